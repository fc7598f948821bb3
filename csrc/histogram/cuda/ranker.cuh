// Ranks a few thousand entries in shared memory, without sorting them.
//
// 32 sampled keys cut the entries into 33 segments of about equal size, whatever their
// distribution. Within a segment, interpolation spreads them over so many bins that a bin gets one
// or two. One round of counting groups the entries by bin, and an entry's rank is then its bin's
// start plus a count over its few neighbours. That is one pass where a radix sort needs eight.
//
// A key that equals a sampled one gets a bin to itself, which needs no comparisons: any value that
// is common is sampled. Unlucky samples cost time and nothing else. The order within a bin depends
// on the atomics, but no rank does.
#pragma once

#include "histogram/cuda/block.cuh"
#include "histogram/orders.h"

namespace highway_ext::histogram::cuda {

inline constexpr int kMaxRankerThreads = 512;

template <typename Order>
class Ranker {
  using Key = typename Order::Key;
  using Entry = typename Order::Entry;

  static constexpr int kSamples = kWarpSize;
  static constexpr int kBinsPerThread = kBatchSize + 1;
  static constexpr int kPureFlag = 1 << 15;

 public:
  // A block ranks at most kBatchSize entries a thread.
  static constexpr int kBytesPerThread =
      kBatchSize * (sizeof(Entry) + sizeof(uint16_t)) + kBinsPerThread * sizeof(uint32_t);

  static int most_threads(const Context& context) {
    const int fit = (context.device.shared_bytes - kFixedSharedBytes) / kBytesPerThread;
    return context.cramped ? 2 * kWarpSize
                           : std::min(fit / kWarpSize * kWarpSize, kMaxRankerThreads);
  }

  // The position, among `count`, that this thread of the first warp should sample.
  __device__ static uint32_t sample_position(uint32_t count) {
    return (threadIdx.x * count + PositionHash::below(count, threadIdx.x)) / kSamples;
  }

  __device__ Ranker()
      : entries_(dynamic_shared<Entry>()),
        ends_(reinterpret_cast<uint32_t*>(entries_ + kBatchSize * blockDim.x)),
        tags_(reinterpret_cast<uint16_t*>(ends_ + kBinsPerThread * blockDim.x)) {}

  // Groups the block's entries, and gives each its place among them. `present` has a bit for each
  // of this thread's, none from `rounds` on. Only the first warp's `sample` is read.
  __device__ __forceinline__ void group(const Entry (&entries)[kBatchSize], uint32_t present,
                                        int rounds, Key sample, uint32_t (&places)[kBatchSize]) {
    __shared__ Segments segments;
    const int segment_bins = kBinsPerThread * blockDim.x / (kSamples + 1);
    bins_ = segment_bins * (kSamples + 1);
    for (int bin = threadIdx.x; bin < bins_; bin += blockDim.x) ends_[bin] = 0;
    if (threadIdx.x < kSamples) segments.build(sample, segment_bins);
    __syncthreads();

    uint32_t tags[kBatchSize];
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) {
      if (i >= rounds) break;
      tags[i] = segments.tag_of(Order::key(entries[i]), segment_bins);
      places[i] = claim(ends_, tags[i] & ~kPureFlag, present >> i & 1,
                        !Order::kSplit && (tags[i] & kPureFlag) != 0);
    }
    accumulate_in_place(ends_, bins_);
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) {
      if ((present >> i & 1) == 0) continue;
      places[i] += start_of(tags[i] & ~kPureFlag);
      entries_[places[i]] = entries[i];
      tags_[places[i]] = tags[i];
    }
    __syncthreads();
  }

  __device__ uint32_t count() const { return ends_[bins_ - 1]; }
  __device__ Entry& entry(uint32_t place) const { return entries_[place]; }

  // How many keys are less than or equal to the one at `place`. With kStable, equal keys at later
  // places do not count. Neighbouring threads should take neighbouring places: they then read the
  // same entries, and loop equally long.
  template <bool kStable>
  __device__ __forceinline__ uint32_t rank(uint32_t place) const {
    const uint32_t tag = tags_[place], bin = tag & ~kPureFlag, end = ends_[bin];
    if (tag & kPureFlag) return kStable ? place + 1 : end;
    const Key key = Order::key(entries_[place]);
    uint32_t rank = start_of(bin);
#pragma unroll 1
    for (uint32_t other = rank; other < end; ++other) {
      const Key other_key = Order::key(entries_[other]);
      rank += kStable && other > place ? other_key < key : other_key <= key;
    }
    return rank;
  }

  // A place's tag is free for its rank, once that is known.
  __device__ uint16_t& scratch(uint32_t place) const { return tags_[place]; }

 private:
  // Segment j holds the keys above bounds[j] and up to bounds[j + 1], the first and the last
  // segment also those beyond.
  struct Segments {
    Key bounds[kSamples + 2];
    float scales[kSamples + 1];

    __device__ void build(Key sample, int bins) {
      const int lane = threadIdx.x;
      bounds[lane + 1] = sample;
      __syncwarp();
      int rank = 0;
#pragma unroll 8
      for (int other = 0; other < kSamples; ++other) {
        rank += other < lane ? bounds[other + 1] <= sample : bounds[other + 1] < sample;
      }
      __syncwarp();
      bounds[rank + 1] = sample;
      __syncwarp();
      if (lane == 0) {
        // The tails are taken to reach as far again as their outermost samples are spread.
        const Key first = bounds[1], below = bounds[5] - first;
        const Key last = bounds[kSamples], above = last - bounds[kSamples - 4];
        bounds[0] = first > below ? first - below : 0;
        bounds[kSamples + 1] = ~last > above ? last + above : ~Key{0};
      }
      __syncwarp();
      for (int segment = lane; segment <= kSamples; segment += kWarpSize) {
        const Key width = bounds[segment + 1] - bounds[segment];
        scales[segment] = __fdividef(bins - 1, static_cast<float>(width) + 1);
      }
    }

    // The key's bin, which never falls as the key rises, and whether all keys there are equal.
    __device__ __forceinline__ uint32_t tag_of(Key key, int bins) const {
      int segment = 0;
#pragma unroll
      for (int step = kSamples / 2; step > 0; step /= 2) {
        if (bounds[segment + step] < key) segment += step;
      }
      if (bounds[segment + 1] < key) ++segment;
      if (segment < kSamples && bounds[segment + 1] == key) {
        return (segment * bins + bins - 1) | kPureFlag;
      }
      const Key low = bounds[segment];
      const float spread = static_cast<float>(key > low ? key - low : 0) * scales[segment];
      return segment * bins + static_cast<int>(fminf(spread, bins - 2));
    }
  };

  __device__ uint32_t start_of(uint32_t bin) const { return bin > 0 ? ends_[bin - 1] : 0; }

  Entry* entries_;
  uint32_t* ends_;
  uint16_t* tags_;
  int bins_;
};

// Groups a whole row that fits in the block, and returns this thread's samples.
template <typename Order>
__device__ __forceinline__ Batch<typename Order::Real> group_row(Ranker<Order>& ranker,
                                                                 const Samples& samples,
                                                                 int64_t row,
                                                                 uint32_t (&places)[kBatchSize]) {
  const RowReader<typename Order::Real> reader(samples, row);
  const auto batch = reader.read(threadIdx.x, blockDim.x, samples.count);
  auto sample = ~typename Order::Key{0};
  if (threadIdx.x < kWarpSize) {
    const uint32_t position = ranker.sample_position(samples.count);
    const auto value = reader.read_one(position);
    if (value == value) sample = Order::key(Order::entry(value, position));
  }
  typename Order::Entry entries[kBatchSize];
#pragma unroll
  for (int i = 0; i < kBatchSize; ++i)
    entries[i] = Order::entry(batch.values[i], batch.position(i));
  ranker.group(entries, batch.taking_part, ceil_div<uint32_t>(samples.count, blockDim.x), sample,
               places);
  return batch;
}

}  // namespace highway_ext::histogram::cuda
