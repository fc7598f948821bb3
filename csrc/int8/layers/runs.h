// A run is a few adjacent elements that are loaded or stored together, and held in 32-bit words.
#pragma once

#include <cassert>
#include <cstring>

#include "common/floats.h"
#include "int8/layers/args.h"

namespace highway_ext::int8::layers {

// Returns the widest access size that divides `bytes`. A run's address is a multiple of it.
HIGHWAY_INLINE constexpr int access_bytes(int bytes) {
  return bytes % 16 == 0 ? 16 : bytes & -bytes;
}

template <int kBytes>
struct alignas(kBytes < 4 ? 4 : access_bytes(kBytes)) Run {
  static_assert(kBytes < 3 || kBytes % 4 == 0);
  static constexpr int kWords = ceil_div(kBytes, 4);
  uint32_t words[kWords];

  HIGHWAY_INLINE static Run load(const std::byte* place) {
    Run run{};
#ifdef __CUDA_ARCH__
    if constexpr (kBytes == 1) run.words[0] = *reinterpret_cast<const uint8_t*>(place);
    if constexpr (kBytes == 2) run.words[0] = *reinterpret_cast<const uint16_t*>(place);
    if constexpr (kBytes >= 4) run = *reinterpret_cast<const Run*>(place);
#else
    assert(is_aligned(place));
    memcpy(run.words, place, kBytes);
#endif
    return run;
  }

  HIGHWAY_INLINE void store(std::byte* place) const {
#ifdef __CUDA_ARCH__
    if constexpr (kBytes == 1) *reinterpret_cast<uint8_t*>(place) = words[0];
    if constexpr (kBytes == 2) *reinterpret_cast<uint16_t*>(place) = words[0];
    if constexpr (kBytes >= 4) *reinterpret_cast<Run*>(place) = *this;
#else
    assert(is_aligned(place));
    memcpy(place, words, kBytes);
#endif
  }

  HIGHWAY_INLINE static bool is_aligned(const std::byte* place) {
    return reinterpret_cast<uintptr_t>(place) % access_bytes(kBytes) == 0;
  }

  // Makes the lowest byte of `value` the `index`-th of the run.
  HIGHWAY_INLINE void set_byte(int index, uint32_t value) {
    uint32_t& word = words[index / 4];
#ifdef __CUDA_ARCH__
    const int nibble = index % 4 * 4;
    word = __byte_perm(word, value, (0x3210 & ~(0xf << nibble)) | 4 << nibble);
#else
    const int shift = index % 4 * 8;
    word = (word & ~(0xffu << shift)) | (value & 0xff) << shift;
#endif
  }
};

template <auto kValue>
using Constant = std::integral_constant<decltype(kValue), kValue>;

#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <typename Function>
HIGHWAY_INLINE void with_float_type(Element type, const Function& function) {
  if (type == Element::kFloat16) return function(Constant<Element::kFloat16>{});
  if (type == Element::kBFloat16) return function(Constant<Element::kBFloat16>{});
  function(Constant<Element::kFloat32>{});
}

// The `index`-th element of a run of floats.
template <Element kType, int kBytes>
HIGHWAY_INLINE float float_at(const Run<kBytes>& run, int index) {
  if constexpr (kType == Element::kFloat32) {
    return bit_cast<float>(run.words[index]);
  } else {
    const uint32_t bits = run.words[index / 2] >> (index % 2 * 16);
    if constexpr (kType == Element::kBFloat16) return bit_cast<float>(bits << 16);
#ifdef __CUDACC__
    return __half2float(__ushort_as_half(bits));
#else
    return c10::Half(static_cast<uint16_t>(bits), c10::Half::from_bits());
#endif
  }
}

// Two floats, rounded to a 16-bit type.
template <Element kType>
HIGHWAY_INLINE uint32_t narrow_pair(float low, float high) {
#ifdef __CUDACC__
  if constexpr (kType == Element::kFloat16) return bit_cast<uint32_t>(__floats2half2_rn(low, high));
  return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
#else
  using Narrow = std::conditional_t<kType == Element::kFloat16, Half, BFloat16>;
  return Narrow(low).x | uint32_t{Narrow(high).x} << 16;
#endif
}

template <Element kType, int kSize>
HIGHWAY_INLINE void store_floats(const float (&values)[kSize], std::byte* place) {
  Run<kSize * size_of(kType)> run;
  HIGHWAY_UNROLL
  for (int i = 0; i < run.kWords; ++i) {
    if constexpr (kType == Element::kFloat32) {
      run.words[i] = bit_cast<uint32_t>(values[i]);
    } else {
      run.words[i] = narrow_pair<kType>(values[2 * i], values[kSize == 1 ? 0 : 2 * i + 1]);
    }
  }
  run.store(place);
}

}  // namespace highway_ext::int8::layers
