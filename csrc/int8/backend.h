// The convolution kernels of one kind of device.
#pragma once

#include <c10/core/Event.h>

#include "common/backend.h"
#include "int8/cpu/kernels.h"

namespace highway_ext::int8 {

struct Backend {
  int64_t (*prepared_bytes)(const Filter&);
  void (*prepare)(const PrepareArgs&);
  void (*convolve)(const ConvolveArgs&);
  bool (*is_capturing)();                   // whether the current stream is, into a CUDA graph
  bool (*has_happened)(const c10::Event&);  // may be asked during a capture

  static const Backend& on_cuda();  // Its prepared block suits every card.
  static const Backend& on_cpu() {
    static const Backend backend{cpu::prepared_bytes, cpu::prepare, cpu::convolve,
                                 [] { return false; }, [](const c10::Event&) { return true; }};
    return backend;
  }
};

}  // namespace highway_ext::int8
