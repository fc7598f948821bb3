// The sums of a few panels, for a few pixels at a time, in registers.
//
// No instruction here saturates. The sums are unsigned: with the bias they may wrap, which the
// epilogue undoes.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <algorithm>
#include <type_traits>

#include "common/cpu/vectors.h"
#include "int8/cpu/layout.h"
#include "int8/cpu/tiling.h"

namespace highway_ext::int8::cpu {

template <int kBytes>
using Words = typename VectorOf<uint32_t, kBytes>::Type;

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

[[gnu::target("avx512f")]] inline void broadcast(Words<64>& words, int32_t word) {
  words = Words<64>(_mm512_set1_epi32(word));
}

[[gnu::target("avx512vnni")]] inline void add_products(Words<64>& sum, const Words<64>& a,
                                                       const Words<64>& b) {
  sum = Words<64>(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
}

// Each word of `a` is four uint8, and of `b` four int8.
[[gnu::target("avx512vnni")]] inline void add_quads(Words<64>& sum, const Words<64>& a,
                                                    const Words<64>& b) {
  sum = Words<64>(_mm512_dpbusd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
}
#endif

template <typename Staged>
struct Operands {
  const std::byte* panels;  // the first one's head
  int64_t panel_bytes;
  const Staged* input;          // the merged group's first channel, in the first staged pixel
  const int64_t* step_offsets;  // [steps], from a pixel's origin to what the step multiplies
  int steps;

  HIGHWAY_INLINE const PanelHead* head(int panel) const {
    return reinterpret_cast<const PanelHead*>(panels + panel * panel_bytes);
  }

  HIGHWAY_INLINE const Step* steps_of(int panel) const {
    return reinterpret_cast<const Step*>(head(panel) + 1);
  }

  // Returns what a panel's sums start from.
  HIGHWAY_INLINE const auto* starts_of(int panel) const {
    if constexpr (std::is_same_v<Staged, uint8_t>) {
      return steps_of(panel)[steps].starts;
    } else {
      return head(panel)->bias;
    }
  }
};

// `origins` is where each pixel's first tap is staged. `sums` has [kPixels, kPanel] for each panel,
// kTileSums apart.
template <typename Target, int kPanels, int kPixels, typename Staged>
HIGHWAY_INLINE void sum_pixels(const Operands<Staged>& operands, const int64_t* origins,
                               int32_t* sums) {
  using Vector = Words<Target::kVectorBytes>;
  constexpr int64_t kLanes = Target::kVectorBytes / 4, kParts = kPanel / kLanes;
  constexpr int kVectors = kPanels * kParts;
  const auto lane_of = [](int v) { return v % kParts * kLanes; };

  Vector totals[kPixels][kVectors];
  const Staged* inputs[kPixels];
  for (int pixel = 0; pixel < kPixels; ++pixel) {
    inputs[pixel] = operands.input + origins[pixel];
    for (int v = 0; v < kVectors; ++v) {
      totals[pixel][v] = load_vector<Vector>(operands.starts_of(v / kParts) + lane_of(v));
    }
  }
  int64_t step = 0;
  do {
    const int64_t offset = operands.step_offsets[step];
    for (int pixel = 0; pixel < kPixels; ++pixel) {
      for (int v = 0; v < kVectors; ++v) {
        const Step* steps = operands.steps_of(v / kParts);
        const auto weights = load_vector<Vector>(steps[step].pairs[lane_of(v)]);
        Vector values;
        if constexpr (std::is_same_v<Staged, int32_t>) {
          values = load_vector<Vector>(inputs[pixel] + offset + lane_of(v));
        } else {
          broadcast(values, load_vector<int32_t>(inputs[pixel] + offset));
        }
        if constexpr (std::is_same_v<Staged, uint8_t>) {
          add_quads(totals[pixel][v], values, weights);
        } else {
          add_products(totals[pixel][v], values, weights);
        }
      }
    }
  } while (++step < operands.steps);
  for (int64_t pixel = 0; pixel < kPixels; ++pixel) {
    for (int v = 0; v < kVectors; ++v) {
      store_vector(sums + v / kParts * kTileSums + pixel * kPanel + lane_of(v), totals[pixel][v]);
    }
  }
}

// The most panels that are summed together. Only AVX-512 has the registers for several, and only
// the panels of a dense layer share their input.
template <typename Target, typename Staged>
constexpr int kPanelsTogether = Target::kVectorBytes == sizeof(Step) &&
                                        !std::is_same_v<Staged, int32_t>
                                    ? kMaxPanels
                                    : 1;

template <typename Target, int kPanels, typename Staged>
HIGHWAY_INLINE void sum_tile(const Operands<Staged>& operands, const int64_t* origins, int pixels,
                             int32_t* sums) {
  // Sums take three quarters of the vector registers. Each pixel also needs one for its address.
  constexpr bool kWide = Target::kVectorBytes == sizeof(Step);
  constexpr int kPixels =
      kWide ? std::min(24 / kPanels, 8) : 12 * Target::kVectorBytes / sizeof(Step);
  int64_t pixel = 0;
  for (; pixel + kPixels <= pixels; pixel += kPixels) {
    sum_pixels<Target, kPanels, kPixels>(operands, origins + pixel, sums + pixel * kPanel);
  }
  for (; pixel < pixels; ++pixel) {
    sum_pixels<Target, kPanels, 1>(operands, origins + pixel, sums + pixel * kPanel);
  }
}

}  // namespace highway_ext::int8::cpu
