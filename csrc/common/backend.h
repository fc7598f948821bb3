// Picks a family's kernels for a device.
#pragma once

#include <c10/core/Device.h>

namespace highway_ext {

// A family's backend.h declares its Backend. Only a CUDA build defines `on_cuda`, whose kernels run
// on the current device and stream.
template <typename Backend>
const Backend& backend_for([[maybe_unused]] c10::Device device) {
#ifdef HIGHWAY_EXT_WITH_CUDA
  if (device.is_cuda()) return Backend::on_cuda();
#endif
  return Backend::on_cpu();
}

}  // namespace highway_ext
