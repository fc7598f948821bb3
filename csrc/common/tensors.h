// Checked tensors, as the kernels take them.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "common/images.h"

namespace highway_ext {

using OptionalTensor = std::optional<at::Tensor>;

// For a tensor that is known to have one of the four.
inline Dtype dtype_of(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kHalf:
      return Dtype::kFloat16;
    case at::kBFloat16:
      return Dtype::kBFloat16;
    case at::kFloat:
      return Dtype::kFloat32;
    default:
      return Dtype::kFloat64;
  }
}

// A negative view, or zeros that have no memory, as plain values. The dispatcher does this for
// every operator but those that are made of others.
inline at::Tensor in_memory(const at::Tensor& tensor) {
  return tensor.is_neg() || tensor._is_zerotensor() ? tensor.clone() : tensor;
}

// Asking for a mutable pointer would copy a tensor that is shared until it is written.
inline std::byte* bytes_of(const at::Tensor& tensor) {
  return static_cast<std::byte*>(const_cast<void*>(tensor.const_data_ptr()));
}

// On a 16-byte boundary, as a vector load wants it.
inline bool is_aligned(const at::Tensor& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0;
}

// For a tensor of three or four dimensions.
inline Images images_of(const at::Tensor& tensor) {
  const bool batched = tensor.dim() == 4;
  const auto size = [&](int64_t dim) { return static_cast<int>(tensor.size(dim)); };
  return {.data = bytes_of(tensor),
          .batch = batched ? size(0) : 1,
          .channels = size(-3),
          .height = size(-2),
          .width = size(-1),
          .batch_stride = batched ? tensor.stride(0) : tensor.numel(),
          .channel_stride = tensor.stride(-3),
          .row_stride = tensor.stride(-2),
          .column_stride = tensor.stride(-1)};
}

inline Pair pair_of(at::IntArrayRef values) {
  return {static_cast<int>(values[0]), static_cast<int>(values[1])};
}

}  // namespace highway_ext
