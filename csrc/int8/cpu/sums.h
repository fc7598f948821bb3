// The sums of one panel, for a few pixels at a time, in registers.
//
// Both factors have 16 bits, so no product or sum saturates. The sums are unsigned: with the bias
// they may wrap, which the epilogue undoes.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <cstring>
#include <type_traits>

#include "int8/cpu/layout.h"

namespace highway_ext::int8::cpu {

template <int kBytes>
struct WordsOf {
  using Type [[gnu::vector_size(kBytes)]] = uint32_t;
};

template <int kBytes>
using Words = typename WordsOf<kBytes>::Type;

// Each word of `a` and of `b` is two int16. Adds their two products to that word of `sum`.
HIGHWAY_INLINE void add_products(Words<16>& sum, const Words<16>& a, const Words<16>& b) {
#ifdef __x86_64__
  sum += Words<16>(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  using Signed [[gnu::vector_size(16)]] = int32_t;
  sum += Words<16>((Signed(a << 16) >> 16) * (Signed(b << 16) >> 16) +
                   (Signed(a) >> 16) * (Signed(b) >> 16));
#endif
}

HIGHWAY_INLINE void broadcast(Words<16>& words, int32_t word) {
  words = Words<16>{} + static_cast<uint32_t>(word);
}

#ifdef __x86_64__
// Having a target, these cannot be forced inline. They are inlined once their callers have been.
[[gnu::target("avx2")]] inline void broadcast(Words<32>& words, int32_t word) {
  words = Words<32>(_mm256_set1_epi32(word));
}

[[gnu::target("avx2")]] inline void add_products(Words<32>& sum, const Words<32>& a,
                                                 const Words<32>& b) {
  sum += Words<32>(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}
#endif

template <typename Staged>
struct Operands {
  const PanelHead* panel;
  const Staged* input;          // the merged group's first channel, in the first staged pixel
  const int64_t* step_offsets;  // [steps], from a pixel's origin to what the step multiplies
  int steps;
};

// `origins` is where each pixel's first tap is staged, and `sums` is [kPixels, kPanel].
template <typename Target, int kPixels, typename Staged>
HIGHWAY_INLINE void sum_pixels(const Operands<Staged>& operands, const int64_t* origins,
                               int32_t* sums) {
  using Vector = Words<Target::kVectorBytes>;
  constexpr int64_t kLanes = Target::kVectorBytes / 4, kVectors = kPanel / kLanes;
  constexpr bool kDepthwise = std::is_same_v<Staged, int32_t>;

  Vector totals[kPixels][kVectors];
  const Staged* inputs[kPixels];
  for (int pixel = 0; pixel < kPixels; ++pixel) {
    inputs[pixel] = operands.input + origins[pixel];
    for (int v = 0; v < kVectors; ++v) {
      Vector bias;
      std::memcpy(&bias, operands.panel->bias + v * kLanes, sizeof(bias));
      totals[pixel][v] = bias;
    }
  }
  const auto* steps = reinterpret_cast<const Step*>(operands.panel + 1);
  int step = 0;
  do {
    const int64_t offset = operands.step_offsets[step];
    for (int pixel = 0; pixel < kPixels; ++pixel) {
      for (int v = 0; v < kVectors; ++v) {
        Vector weights, values;
        std::memcpy(&weights, steps[step].weights[v * kLanes], sizeof(weights));
        if constexpr (kDepthwise) {
          std::memcpy(&values, inputs[pixel] + offset + v * kLanes, sizeof(values));
        } else {
          int32_t pair;
          std::memcpy(&pair, inputs[pixel] + offset, sizeof(pair));
          broadcast(values, pair);
        }
        add_products(totals[pixel][v], values, weights);
      }
    }
  } while (++step < operands.steps);
  for (int64_t pixel = 0; pixel < kPixels; ++pixel) {
    for (int v = 0; v < kVectors; ++v) {
      const Vector total = totals[pixel][v];
      std::memcpy(sums + pixel * kPanel + v * kLanes, &total, sizeof(total));
    }
  }
}

template <typename Target, typename Staged>
HIGHWAY_INLINE void sum_tile(const Operands<Staged>& operands, const int64_t* origins, int pixels,
                             int32_t* sums) {
  // Twelve vectors of sums, in sixteen registers.
  constexpr int kPixels = 12 * Target::kVectorBytes / sizeof(Step);
  int64_t pixel = 0;
  for (; pixel + kPixels <= pixels; pixel += kPixels) {
    sum_pixels<Target, kPixels>(operands, origins + pixel, sums + pixel * kPanel);
  }
  for (; pixel < pixels; ++pixel) {
    sum_pixels<Target, 1>(operands, origins + pixel, sums + pixel * kPanel);
  }
}

}  // namespace highway_ext::int8::cpu
