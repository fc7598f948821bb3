// The histogram kernels of one kind of device.
#pragma once

#include "common/backend.h"
#include "histogram/cpu/kernels.h"

namespace highway_ext::histogram {

struct Backend {
  void (*sort)(const Samples&, const Sorted&);
  void (*match_exactly)(const MatchArgs&);
  void (*count)(const Samples&, const BinRule&, const Tally&);
  void (*match_by_bins)(const MatchArgs&, const BinRule&);
  void (*accumulate)(const double* counts, int64_t rows, int64_t bins, double* cumulative);
  // Null on the CPU, where values.cpp reads the values itself.
  void (*assert_int64)(const Samples&, bool is_reference) = nullptr;
  void (*assert_counts)(const double* counts, int64_t rows, int64_t bins,
                        const double* summary) = nullptr;
  void (*assert_demands)(const Reference&, int64_t rows, const Demands&) = nullptr;

  static const Backend& on_cuda();
  static const Backend& on_cpu() {
    static const Backend backend{cpu::sort, cpu::match_exactly, cpu::count, cpu::match_by_bins,
                                 cpu::accumulate};
    return backend;
  }
};

}  // namespace highway_ext::histogram
