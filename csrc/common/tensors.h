// Converts checked tensors into the plain structs that the kernels take.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "common/images.h"

namespace highway_ext {

using OptionalTensor = std::optional<at::Tensor>;

// The dtype must be one that check_float accepts.
inline Dtype dtype_of(at::ScalarType dtype) {
  switch (dtype) {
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

inline Dtype dtype_of(const at::Tensor& tensor) { return dtype_of(tensor.scalar_type()); }

// Copies a negative view or a zero tensor, whose memory does not hold its values, into a plain one.
// The dispatcher does this itself, except for operators that are composed of other operators.
inline at::Tensor materialized(const at::Tensor& tensor) {
  return tensor.is_neg() || tensor._is_zerotensor() ? tensor.clone() : tensor;
}

// Returns the tensor's data. Asking torch for a mutable pointer would copy a copy-on-write tensor.
inline std::byte* bytes_of(const at::Tensor& tensor) {
  return static_cast<std::byte*>(const_cast<void*>(tensor.const_data_ptr()));
}

// Returns whether the data starts on a 16-byte boundary, as vector loads need.
inline bool is_aligned(const at::Tensor& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0;
}

// The tensor must have three or four dimensions.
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
