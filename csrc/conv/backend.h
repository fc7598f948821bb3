// The convolution kernel of one kind of device.
#pragma once

#include "common/backend.h"
#include "conv/cpu/kernels.h"

namespace highway_ext::conv {

struct Backend {
  void (*convolve)(const ConvolveArgs&);

  static const Backend& on_cuda();
  static const Backend& on_cpu() {
    static const Backend backend{cpu::convolve};
    return backend;
  }
};

}  // namespace highway_ext::conv
