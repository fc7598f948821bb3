// Short vectors of elements, as they lie in registers and move through memory.
#pragma once

#include <cstddef>
#include <type_traits>

#include "common/floats.h"

namespace highway_ext {

// Aligned so that it is loaded or stored with as few instructions as possible.
template <typename T, int kSize>
struct alignas(sizeof(T) * kSize < 16 ? sizeof(T) * kSize : 16) Vector {
  T values[kSize];

  __device__ T& operator[](int i) { return values[i]; }
  __device__ const T& operator[](int i) const { return values[i]; }
};

// 16-bit elements are kept in 32-bit words. If they were kept as elements, the compiler would move
// them between registers right after the load, and so would wait for a load that was issued early.
template <typename T>
using Word = std::conditional_t<sizeof(T) == 2, uint32_t, T>;

// Converts the `index`-th element of a word to the accumulator type.
template <typename T>
__device__ AccType<T> widen(Word<T> word, int index = 0) {
  if constexpr (std::is_same_v<T, __half>) {
    float low, high;
    asm("{.reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
        : "=f"(low), "=f"(high)
        : "r"(word));
    return index == 0 ? low : high;
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return __uint_as_float(index == 0 ? word << 16 : word & 0xffff0000u);
  } else {
    return word;
  }
}

// kSize adjacent elements, as they lie in memory.
template <typename T, int kSize>
struct Packed {
  static constexpr int kPerWord = sizeof(Word<T>) / sizeof(T);
  Vector<Word<T>, kSize / kPerWord> words;

  __device__ static Packed from(const Vector<AccType<T>, kSize>& values) {
    Packed packed;
#pragma unroll
    for (int i = 0; i < kSize / kPerWord; ++i) {
      if constexpr (std::is_same_v<T, __half>) {
        const __half2 pair = __floats2half2_rn(values[2 * i], values[2 * i + 1]);
        packed.words[i] = reinterpret_cast<const uint32_t&>(pair);
      } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
        const __nv_bfloat162 pair = __floats2bfloat162_rn(values[2 * i], values[2 * i + 1]);
        packed.words[i] = reinterpret_cast<const uint32_t&>(pair);
      } else {
        packed.words[i] = values[i];
      }
    }
    return packed;
  }

  __device__ AccType<T> operator[](int i) const {
    return widen<T>(words[i / kPerWord], i % kPerWord);
  }

  __device__ void store_element(int i, std::byte* place) const {
    if constexpr (kPerWord == 2) {
      *reinterpret_cast<uint16_t*>(place) = words[i / 2] >> (i % 2 * 16);
    } else {
      *reinterpret_cast<T*>(place) = words[i];
    }
  }
};

// A lone 16-bit element fills only half a word.
template <typename T>
struct Packed<T, 1> {
  static constexpr int kPerWord = 1;
  Vector<std::conditional_t<sizeof(T) == 2, uint16_t, T>, 1> words;

  __device__ static Packed from(const Vector<AccType<T>, 1>& values) {
    if constexpr (sizeof(T) == 2) {
      return {static_cast<uint16_t>(Packed<T, 2>::from({values[0], 0}).words[0])};
    } else {
      return {values[0]};
    }
  }

  __device__ AccType<T> operator[](int /*i*/) const { return widen<T>(words[0]); }
  __device__ void store_element(int /*i*/, std::byte* place) const {
    *reinterpret_cast<Packed*>(place) = *this;
  }
};

}  // namespace highway_ext
