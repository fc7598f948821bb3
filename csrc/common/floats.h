// The floating-point types on either device, and conversions to and from their accumulator types.
#pragma once

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#else
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#endif

#include <type_traits>

#include "common/portable.h"

namespace highway_ext {

#ifdef __CUDACC__
using Half = __half;
using BFloat16 = __nv_bfloat16;
#else
using Half = c10::Half;
using BFloat16 = c10::BFloat16;
#endif

// The type in which values of T are summed.
template <typename T>
using AccType = std::conditional_t<std::is_same_v<T, double>, double, float>;

// PyTorch's build flags turn off the conversions that CUDA's 16-bit types have of their own.
template <typename T>
HIGHWAY_INLINE AccType<T> to_acc(T value) {
#ifdef __CUDACC__
  if constexpr (std::is_same_v<T, Half>) {
    return __half2float(value);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return __bfloat162float(value);
  } else {
    return value;
  }
#else
  return static_cast<AccType<T> >(value);
#endif
}

// Rounds to the nearest value, with ties to even.
template <typename T>
HIGHWAY_INLINE T from_acc(AccType<T> value) {
#ifdef __CUDACC__
  if constexpr (std::is_same_v<T, Half>) {
    return __float2half_rn(value);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return __float2bfloat16_rn(value);
  } else {
    return value;
  }
#else
  return static_cast<T>(value);
#endif
}

// Calls `function` with a value of the type that `dtype` names.
template <typename Function>
void dispatch_dtype(Dtype dtype, Function function) {
  switch (dtype) {
    case Dtype::kFloat16:
      return function(Half{});
    case Dtype::kBFloat16:
      return function(BFloat16{});
    case Dtype::kFloat32:
      return function(float{});
    case Dtype::kFloat64:
      return function(double{});
  }
}

}  // namespace highway_ext
