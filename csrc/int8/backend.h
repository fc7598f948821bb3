// The convolution kernels of one kind of device.
#pragma once

#include "int8/args.h"

namespace highway_ext::int8 {

struct Backend {
  int64_t (*prepared_bytes)(const Filter&);
  void (*prepare)(const PrepareArgs&);
  void (*convolve)(const ConvolveArgs&);
};

// These run on the current device and stream. A prepared block suits every card.
const Backend& cuda_backend();

}  // namespace highway_ext::int8
