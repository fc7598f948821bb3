// The patch kernels of one kind of device.
#pragma once

#include "common/backend.h"
#include "faults/patches/cpu/kernels.h"

namespace highway_ext::faults::patches {

struct Backend {
  void (*gather)(const GatherArgs&);
  void (*compare)(const CompareArgs&);

  static const Backend& on_cuda();
  static const Backend& on_cpu() {
    static const Backend backend{cpu::gather, cpu::compare};
    return backend;
  }
};

}  // namespace highway_ext::faults::patches
