// Advances the chains of a few output channels through a chunk of steps. A lane is an output pixel.
#pragma once

#include <cmath>

#include "common/cpu/vectors.h"
#include "conv/cpu/tiling.h"

namespace highway_ext::conv::cpu {

template <typename Sum>
inline constexpr int kTilePixels = kTileBytes / sizeof(Sum);

// One value for each pixel of a tile.
template <typename Sum>
struct alignas(64) Row {
  Sum pixels[kPitchBytes / sizeof(Sum)];
};

template <typename Sum>
struct MicroTile {
  const Row<Sum>* operands;  // [steps]
  const Sum* weights;        // [channels, steps]
  int64_t weight_pitch;
  Row<Sum>* sums;  // [channels]
  int channels, steps, pixels;
  bool fresh;  // the chains start here, so `sums` holds nothing yet
};

template <typename Target, typename Sum>
class Accumulate {
  using Vector = typename VectorOf<Sum, Target::kVectorBytes>::Type;
  static constexpr int kLanes = Target::kVectorBytes / sizeof(Sum);
  static constexpr int kVectors = 2;

 public:
  // Rows are read and written in whole multiples of this.
  static constexpr int kPixels = kVectors * kLanes;

  HIGHWAY_INLINE void operator()(const MicroTile<Sum>& tile) const {
    int channel = 0;
    advance<kMicroTileChannels>(tile, channel);
    advance<4>(tile, channel);
    advance<2>(tile, channel);
    advance<1>(tile, channel);
  }

 private:
  // `a * b + c` may or may not be fused, so this calls std::fma. That is one instruction on a
  // processor with FMA. On any other it is a call to the C library, which is slow but exact.
  static HIGHWAY_INLINE Vector fused(Vector input, Sum weight, Vector sum) {
    Vector result;
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane) {
      result[lane] = std::fma(input[lane], weight, sum[lane]);
    }
    return result;
  }

  template <int kChannels>
  static HIGHWAY_INLINE void advance(const MicroTile<Sum>& tile, int& channel) {
    for (; channel + kChannels <= tile.channels; channel += kChannels) {
      for (int pixel = 0; pixel < tile.pixels; pixel += kPixels) {
        advance_in_registers<kChannels>(tile, channel, pixel);
      }
    }
  }

  template <int kChannels>
  static HIGHWAY_INLINE void advance_in_registers(const MicroTile<Sum> tile, int channel,
                                                  int pixel) {
    constexpr int kSums = kChannels * kVectors;
    const auto place = [&](int i) __attribute__((always_inline)) {
      return tile.sums[channel + i / kVectors].pixels + pixel + i % kVectors * kLanes;
    };
    const Sum* weights = tile.weights + channel * tile.weight_pitch;

    Vector sums[kSums];
#pragma GCC unroll 16
    for (int i = 0; i < kSums; ++i) {
      sums[i] = tile.fresh ? Vector{} : load_vector<Vector>(place(i));
    }
    for (int step = 0; step < tile.steps; ++step) {
      const Sum* inputs = tile.operands[step].pixels + pixel;
#pragma GCC unroll 16
      for (int i = 0; i < kSums; ++i) {
        sums[i] = fused(load_vector<Vector>(inputs + i % kVectors * kLanes),
                        weights[i / kVectors * tile.weight_pitch + step], sums[i]);
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < kSums; ++i) store_vector(place(i), sums[i]);
  }
};

}  // namespace highway_ext::conv::cpu
