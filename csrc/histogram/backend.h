// The kernels of one kind of device.
#pragma once

#include "histogram/args.h"

namespace highway_ext::histogram {

struct Backend {
  void (*sort)(const Samples&, const Sorted&);
  void (*match_exactly)(const MatchArgs&);
  void (*count)(const Samples&, const BinRule&, const Tally&);
  void (*match_by_bins)(const MatchArgs&, const BinRule&);
  void (*accumulate)(const double* counts, int64_t rows, int64_t bins, double* cumulative);
};

// These run on the current device and stream.
const Backend& cuda_backend();

// For tests, and process-wide: see cuda::Context::cramped.
void set_cramped(bool cramped);

}  // namespace highway_ext::histogram
