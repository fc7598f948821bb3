// Copies a table from the host to the device that works on it, without waiting for that device.
#pragma once

#include <ATen/core/Tensor.h>

namespace highway_ext {

// Only a CUDA build defines this.
at::Tensor upload_to_cuda(const at::Tensor& table, at::Device device);

// `table` must be contiguous, with 32-bit or 64-bit elements, and may be changed once this returns.
// `device` must be current. For the CPU, the result is the table itself.
inline at::Tensor upload(const at::Tensor& table, [[maybe_unused]] at::Device device) {
#ifdef HIGHWAY_EXT_WITH_CUDA
  if (device.is_cuda()) return upload_to_cuda(table, device);
#endif
  return table;
}

}  // namespace highway_ext
