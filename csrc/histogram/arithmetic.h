// Arithmetic on which the CPU and the GPU must agree to the bit: sort keys, the hash that splits
// ties, and interpolation.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "common/arithmetic.h"

namespace highway_ext::histogram {

inline constexpr double kInfinity = HUGE_VAL;

HIGHWAY_INLINE bool is_finite(double value) { return fabs(value) < kInfinity; }
HIGHWAY_INLINE bool is_finite(float value) { return fabsf(value) < INFINITY; }

// The point a `share` of the way from `from` to `to`. The ends are exact, and if one is infinite,
// so is every point between.
template <typename Real>
HIGHWAY_INLINE Real between(Real from, Real to, Real share) {
  const Real point = from + unfused_product(to - from, share);
  if (is_finite(point) || share >= 1) return share >= 1 ? to : point;
  if (share <= 0 || !is_finite(from)) return from;
  return unfused_product(from, 1 - share) + unfused_product(to, share);
}

// Returns `dividend / divisor`. The GPU gets the same bits with no branch: such a quotient is never
// so near a tie that what one correction leaves of the error could change its rounding.
HIGHWAY_INLINE double divided_by_count(double dividend, uint32_t divisor) {
#ifdef __CUDA_ARCH__
  const double whole = divisor;
  double inverse = __fdividef(1, divisor);
  for (int step = 0; step < 2; ++step) inverse = fma(inverse, fma(-whole, inverse, 1), inverse);
  const double guess = unfused_product(dividend, inverse);
  return fma(fma(-guess, whole, dividend), inverse, guess);
#else
  return dividend / divisor;
#endif
}

// Half the way from `from` to `to`, which cannot overflow.
HIGHWAY_INLINE double half_distance(double from, double to) {
  return unfused_product(to, 0.5) - unfused_product(from, 0.5);
}

// Samples are compared as `Real`: float if that holds their dtype exactly, and otherwise double.
template <typename Real>
using Bits = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;

// An unsigned integer that orders as the value does. -0 and 0 get the same one.
template <typename Real>
HIGHWAY_INLINE Bits<Real> ordered_bits(Real value) {
  constexpr Bits<Real> kSign = Bits<Real>{1} << (8 * sizeof(Real) - 1);
  const auto bits = bit_cast<std::make_signed_t<Bits<Real>>>(value + 0);
  return bits ^ (bits >> (8 * sizeof(Real) - 1) | kSign);
}

template <typename Real>
HIGHWAY_INLINE Real from_ordered_bits(Bits<Real> bits) {
  constexpr Bits<Real> kSign = Bits<Real>{1} << (8 * sizeof(Real) - 1);
  return bit_cast<Real>((bits & kSign) != 0 ? bits ^ kSign : ~bits);
}

// A fixed permutation of the 32-bit numbers that looks random. Being one, it tells all positions
// apart, and a position can be had back from its hash.
class PositionHash {
 public:
  HIGHWAY_INLINE static uint32_t of(uint32_t position) {
    return fold(fold(fold(position + kOffset) * kFirst) * kSecond);
  }

  HIGHWAY_INLINE static uint32_t position(uint32_t hash) {
    return fold(fold(fold(hash) * kUndoSecond) * kUndoFirst) - kOffset;
  }

  // A number below `count`.
  HIGHWAY_INLINE static uint32_t below(uint32_t count, uint32_t position) {
    return static_cast<uint32_t>(uint64_t{of(position)} * count >> 32);
  }

 private:
  static constexpr uint32_t kOffset = 0x9e3779b9, kFirst = 0x85ebca6b, kSecond = 0xc2b2ae35;
  static constexpr uint32_t kUndoFirst = 0xa5cb9243, kUndoSecond = 0x7ed1b41d;
  static_assert(kFirst * kUndoFirst == 1 && kSecond * kUndoSecond == 1);

  // This function is its own inverse.
  HIGHWAY_INLINE static uint32_t fold(uint32_t bits) { return bits ^ bits >> 16; }
};

}  // namespace highway_ext::histogram
