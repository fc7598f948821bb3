// Spreads keys of any distribution over bins. 32 sampled keys cut them into 33 segments of about
// equal size, and within a segment a key's bin is interpolated.
#pragma once

#include "histogram/cuda/block.cuh"
#include "histogram/orders.h"

namespace highway_ext::histogram::cuda {

// Segment j holds the keys above bounds[j] and up to bounds[j + 1], the first and the last
// segment also those beyond.
template <typename Order>
struct Segments {
  using Key = typename Order::Key;
  using Entry = typename Order::Entry;
  static constexpr int kSamples = kWarpSize;

  Key bounds[kSamples + 2];
  float scales[kSamples + 1];
  // Keys are linear in a value's logarithm, which suits every segment but the one that reaches
  // zero. That one interpolates the values themselves.
  int at_zero;
  float zero_low;

  // The first warp calls this, with a key in each lane.
  __device__ void build(Key sample, int bins) {
    const int lane = threadIdx.x;
    bounds[lane + 1] = sample;
    if (lane == 0) at_zero = -1;
    __syncwarp();
    int rank = 0;
#pragma unroll 8
    for (int other = 0; other < kSamples; ++other) {
      const Key key = bounds[other + 1];
      rank += (key < sample) | ((key == sample) & (other < lane));
    }
    __syncwarp();
    bounds[rank + 1] = sample;
    __syncwarp();
    // The tails are taken to reach four times as far as their outermost samples are spread.
    const Key first = bounds[1], below = bounds[5] - first;
    const Key last = bounds[kSamples], above = last - bounds[kSamples - 4];
    const Key lowest = first / 4 > below ? first - 4 * below : 0;
    const Key highest = ~last / 4 > above ? last + 4 * above : ~Key{0};
    const Key low = lane > 0 ? bounds[lane] : lowest, high = bounds[lane + 1];

    const float low_value = value_of_key<Order>(low), high_value = value_of_key<Order>(high);
    float width = static_cast<float>(high - low) + 1;
    if (low_value <= 0 && high_value > 1e-30f && high_value - low_value < 1e30f) {
      at_zero = lane, zero_low = low_value, width = high_value - low_value;
    }
    scales[lane] = __fdividef(bins - 1, width);
    if (lane == 0) {
      bounds[0] = lowest, bounds[kSamples + 1] = highest;
      scales[kSamples] = __fdividef(bins - 1, static_cast<float>(highest - last) + 1);
    }
  }

  // The entry's bin, which never falls as the key rises, and whether all keys there are equal.
  __device__ __forceinline__ uint32_t bin_of(const Entry& entry, int bins, bool& is_pure) const {
    const Key key = Order::key(entry);
    int segment = 0;
#pragma unroll
    for (int step = kSamples / 2; step > 0; step /= 2) {
      if (bounds[segment + step] < key) segment += step;
    }
    const Key high = bounds[segment + 1];
    if (high < key) ++segment;
    const Key low = bounds[segment];
    const float above = segment == at_zero ? static_cast<float>(Order::value(entry)) - zero_low
                                           : static_cast<float>(key > low ? key - low : 0);
    const int spread = fminf(fmaxf(above * scales[segment], 0), bins - 2);
    is_pure = high == key;
    return segment * bins + (is_pure ? bins - 1 : spread);
  }
};

}  // namespace highway_ext::histogram::cuda
