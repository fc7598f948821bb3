// Small arithmetic helpers that give the same bits on the CPU and the GPU.
#pragma once

#include <type_traits>

#include "common/portable.h"

namespace highway_ext {

// NaN stays NaN.
template <typename T>
HIGHWAY_INLINE T clamp(T value, T low, T high) {
  return value < low ? low : value > high ? high : value;
}

// Binary search: returns the first index in [low, high) for which `holds` is true, or else `high`.
// Once `holds` is true, it must be true for every later index.
template <typename Index, typename Predicate>
HIGHWAY_INLINE Index first_where(Index low, Index high, Predicate holds) {
  while (low < high) {
    const Index middle = low + (high - low) / 2;
    if (holds(middle)) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

// Returns a * b, and keeps the compiler from fusing the product with a later addition.
//
// The preprocessor cannot see a function's target attribute. So a file that calls this from an
// instruction set's `run` must also turn contraction off, as int8/cpu/unfused.h does.
template <typename Real>
HIGHWAY_INLINE Real unfused_product(Real a, std::common_type_t<Real> b) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Real) == 4) return __fmul_rn(a, b);
  return __dmul_rn(a, b);
#elif defined(__FP_FAST_FMA)
  const volatile Real product = a * b;
  return product;
#else
  return a * b;
#endif
}

}  // namespace highway_ext
