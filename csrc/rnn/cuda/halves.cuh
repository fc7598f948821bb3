// Multiplies float32 on float16 tensor cores, to about float32's own precision.
//
// A value times a power of two is split into two *halves*, high + low / 2^11. A product is then
// high high + (high low + low high) / 2^11, and the two *cross* terms are summed apart, since a
// tensor core truncates its sums. The power of two takes the largest of some values to the top of
// float16's range, so those down to 2^-28 of it keep 22 bits, at any magnitude.
#pragma once

#include "common/arithmetic.h"
#include "common/cuda/numeric.cuh"

namespace highway_ext::rnn::cuda {

inline constexpr float kLowUnit = 1.0f / 2048;

// Two values' high halves, and their low ones.
struct Halves {
  uint32_t high;
  uint32_t low;
};

class Scale {
 public:
  // `most` is the largest magnitude. It may be infinite, and is not NaN.
  __device__ explicit Scale(float most)
      : exponent_(clamp(bit_cast<int>(most) & 0x7f800000, 15 << 23, 254 << 23)) {}

  // The first takes `most` to between 2^14 and 2^15, and the second takes it back.
  __device__ float up() const { return __uint_as_float((268U << 23) - exponent_); }
  __device__ float down() const { return __uint_as_float(exponent_ - (14 << 23)); }

  __device__ Halves split(float a, float b) const {
    const auto high = Packed<__half, 2>::from({a * up(), b * up()});
    const auto low = Packed<__half, 2>::from(
        {(a * up() - high[0]) * (1 / kLowUnit), (b * up() - high[1]) * (1 / kLowUnit)});
    return {high.words[0], low.words[0]};
  }

 private:
  uint32_t exponent_;
};

// Returns the largest of `most` and the two values' magnitudes. It passes over NaN.
__device__ inline float largest(float most, float a, float b) {
  return fmaxf(most, fmaxf(fabsf(a), fabsf(b)));
}

// Returns the largest `most` in each kLanes adjacent lanes.
template <int kLanes>
__device__ float largest_in_lanes(float most) {
#pragma unroll
  for (int apart = 1; apart < kLanes; apart *= 2)
    most = fmaxf(most, __shfl_xor_sync(~0u, most, apart));
  return most;
}

}  // namespace highway_ext::rnn::cuda
