// ATen's dtypes, as messages and kernels name them.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>

#include "common/portable.h"

namespace highway_ext {

// The dtype as Python spells it.
inline std::string name_of(at::ScalarType dtype) {
  return c10::str("torch.", c10::getDtypeNames(dtype).first);
}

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

}  // namespace highway_ext
