// The fault kernels of one kind of device.
#pragma once

#include "common/backend.h"
#include "faults/cpu/kernels.h"

namespace highway_ext::faults {

struct Backend {
  void (*strike)(const StrikeArgs&);
  void (*replay)(const ReplayArgs&);

  static const Backend& on_cuda();
  static const Backend& on_cpu() {
    static const Backend backend{cpu::strike, cpu::replay};
    return backend;
  }
};

}  // namespace highway_ext::faults
