// The layers' kernels of one kind of device.
#pragma once

#include "common/backend.h"
#include "int8/layers/cpu/kernels.h"

namespace highway_ext::int8::layers {

struct Backend {
  void (*run)(const Layer&);

  static const Backend& on_cuda();
  static const Backend& on_cpu() {
    static const Backend backend{cpu::run};
    return backend;
  }
};

}  // namespace highway_ext::int8::layers
