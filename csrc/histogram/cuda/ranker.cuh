// Ranks a few thousand entries in shared memory, without sorting them.
//
// 32 sampled keys cut the entries into 33 segments of about equal size, whatever their
// distribution. Within a segment, interpolation spreads them over so many bins that a bin gets one
// or two. One round of counting groups the entries by bin, and an entry's rank is then its bin's
// start plus a count over its few neighbours. That is one pass where a radix sort needs eight.
//
// A bucket of a long row is so narrow that it is usually even already, and then one segment will
// do.
//
// A key that equals a sampled one gets a bin to itself, which needs no comparisons: any value that
// is common is sampled. Unlucky samples cost time and nothing else. The order within a bin depends
// on the atomics, but no rank does.
#pragma once

#include "histogram/cuda/block.cuh"
#include "histogram/orders.h"

namespace highway_ext::histogram::cuda {

inline constexpr int kMaxRankerThreads = 512;
// A block can do nothing until its entries arrive, so each prefetches for the block this many after
// it, which starts at about the time that it ends.
inline constexpr int kBlocksAhead = 400;

template <typename Order>
class Ranker {
  using Key = typename Order::Key;
  using Entry = typename Order::Entry;

  static constexpr int kSamples = kWarpSize;
  static constexpr int kBinsPerThread = kBatchSize + 1;
  static constexpr int kBytesPerThread =
      kBatchSize * (sizeof(Entry) + sizeof(uint16_t)) + kBinsPerThread * sizeof(uint32_t);
  static constexpr int kPureFlag = 1 << 15;
  static constexpr int kNeighbours = 4;  // that are compared together
  static constexpr int kCrowd = 24;      // entries in one bin that make sampling worth its cost

 public:
  static constexpr int kAtOnce = 4;  // places that a thread ranks together

  // A block ranks at most kBatchSize entries a thread.
  HIGHWAY_INLINE static int shared_bytes(int threads) {
    return threads * kBytesPerThread + kNeighbours * sizeof(Entry);
  }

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
        ends_(reinterpret_cast<uint32_t*>(entries_ + kBatchSize * blockDim.x + kNeighbours)),
        tags_(reinterpret_cast<uint16_t*>(ends_ + kBinsPerThread * blockDim.x)) {}

  using Entries = Entry[kBatchSize];
  using Places = uint32_t[kBatchSize];

  // Groups the block's entries, and gives each its place among them. `present` has a bit for each
  // of this thread's. Only the first warp's `sample` is read.
  __device__ __forceinline__ void group(const Entries& entries, uint32_t present, Key sample,
                                        Places& places) {
    __shared__ Segments segments;
    const int segment_bins = bin_count() / (kSamples + 1);
    clear();
    if (threadIdx.x < kSamples) segments.build(sample, segment_bins);
    __syncthreads();

    uint32_t tags[kBatchSize];
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) tags[i] = segments.tag_of(entries[i], segment_bins);
    uint32_t bins[kBatchSize], pure = 0;
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) {
      bins[i] = tags[i] & ~kPureFlag;
      pure |= tags[i] / kPureFlag << i;
    }
    claim_batch(ends_, bins, present, Order::kSplit ? 0 : pure, places);
    __syncthreads();
    settle(entries, tags, present, places);
  }

  // The same for keys that should lie evenly above `low` and up to `high`. If they crowd somewhere
  // after all, it gives up and returns false.
  __device__ __forceinline__ bool group_evenly(const Entries& entries, uint32_t present, Key low,
                                               Key high, Places& places) {
    const float scale = __fdividef(bin_count(), static_cast<float>(high - low));
    clear();
    __syncthreads();
    uint32_t tags[kBatchSize], most = 0;
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) {
      tags[i] = fminf(static_cast<float>(Order::key(entries[i]) - low) * scale, bin_count() - 1);
    }
    claim_batch(ends_, tags, present, 0, places);
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) most = max(most, places[i]);
    if (__syncthreads_or(most > kCrowd)) return false;
    settle(entries, tags, present, places);
    return true;
  }

  __device__ uint32_t count() const { return ends_[bin_count() - 1]; }
  __device__ Entry& entry(uint32_t place) const { return entries_[place]; }

  // Ranks every place, kAtOnce at a time so that their loads overlap. For each such group it calls
  // visit(i, places, ranks), where places[0] is this thread's i-th. Past the end, the last place is
  // repeated. A rank counts the keys that are less than or equal to the place's; with kStable,
  // equal keys at later places do not count.
  template <bool kStable, typename Visit>
  __device__ __forceinline__ void rank_all(Visit visit) const {
    const uint32_t total = count();
#pragma unroll
    for (int round = 0; round < kBatchSize / kAtOnce; ++round) {
      const uint32_t first = round * kAtOnce * blockDim.x + threadIdx.x;
      if (first >= total) break;
      uint32_t places[kAtOnce], ranks[kAtOnce], next[kAtOnce], ends[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        // Neighbouring threads take neighbouring places, and so read the same entries.
        const uint32_t place = places[i] = min(first + i * blockDim.x, total - 1);
        const uint32_t tag = tags_[place], bin = tag & ~kPureFlag, start = start_of(bin);
        const uint32_t counted = start + count_from<kStable>(start, place);
        ends[i] = ends_[bin];
        ranks[i] = tag & kPureFlag ? (kStable ? place + 1 : ends[i]) : counted;
        next[i] = tag & kPureFlag ? ends[i] : start + kNeighbours;
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
#pragma unroll 1
        for (; next[i] < ends[i]; next[i] += kNeighbours) {
          ranks[i] += count_from<kStable>(next[i], places[i]);
        }
      }
      visit(round * kAtOnce, places, ranks);
    }
  }

  // Room for a 32-bit word for each place, also once every rank is known.
  __device__ uint32_t* scratch() const { return ends_; }

 private:
  // Segment j holds the keys above bounds[j] and up to bounds[j + 1], the first and the last
  // segment also those beyond.
  struct Segments {
    Key bounds[kSamples + 2];
    float scales[kSamples + 1];
    // Keys are linear in a value's logarithm, which suits every segment but the one that reaches
    // zero. That one interpolates the values themselves.
    int at_zero;
    float zero_low;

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
    __device__ __forceinline__ uint32_t tag_of(const Entry& entry, int bins) const {
      const Key key = Order::key(entry);
      const Key* bound = bounds;
#pragma unroll
      for (int step = kSamples / 2; step > 0; step /= 2) {
        if (bound[step] < key) bound += step;
      }
      const Key high = bound[1];
      if (high < key) ++bound;
      const Key low = *bound;
      const int segment = bound - bounds;
      const float above = segment == at_zero ? static_cast<float>(Order::value(entry)) - zero_low
                                             : static_cast<float>(key > low ? key - low : 0);
      const int spread = fminf(fmaxf(above * scales[segment], 0), bins - 2);
      return segment * bins + (high == key ? bins - 1 + kPureFlag : spread);
    }
  };

  // A bare value compares as its key would, and need not be turned into one.
  __device__ static auto comparable(const Entry& entry) {
    if constexpr (std::is_floating_point_v<Entry>) {
      return entry;
    } else {
      return Order::key(entry);
    }
  }

  // How many of the kNeighbours entries from `first` count towards the rank at `place`. They may
  // run past its bin, since later bins hold greater keys, and so do the guards after the last.
  template <bool kStable>
  __device__ __forceinline__ uint32_t count_from(uint32_t first, uint32_t place) const {
    const auto key = comparable(entries_[place]);
    uint32_t count = 0;
#pragma unroll
    for (int i = 0; i < kNeighbours; ++i) {
      const auto other = comparable(entries_[first + i]);
      count += (other < key) | ((other == key) & (!kStable || first + i <= place));
    }
    return count;
  }

  __device__ static int bin_count() { return kBinsPerThread * blockDim.x; }
  __device__ uint32_t start_of(uint32_t bin) const { return bin > 0 ? ends_[bin - 1] : 0; }

  // Each thread looks after a run of bins. Its length is odd, so it meets no bank conflict.
  __device__ uint32_t* own_bins() const { return ends_ + threadIdx.x * kBinsPerThread; }

  __device__ void clear() const {
#pragma unroll
    for (int i = 0; i < kBinsPerThread; ++i) own_bins()[i] = 0;
  }

  // Turns the bins' counts into their ends, and moves each entry from its place in its bin to its
  // place in the block.
  __device__ __forceinline__ void settle(const Entries& entries, const Places& tags,
                                         uint32_t present, Places& places) {
    uint32_t ends[kBinsPerThread], sum = 0;
#pragma unroll
    for (int i = 0; i < kBinsPerThread; ++i) ends[i] = sum += own_bins()[i];
    const uint32_t start = sum_before(sum);
#pragma unroll
    for (int i = 0; i < kBinsPerThread; ++i) own_bins()[i] = start + ends[i];
    if (threadIdx.x == blockDim.x - 1) {
      memset(entries_ + start + sum, 0xff, kNeighbours * sizeof(Entry));
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) {
      if (present >> i & 1) places[i] += start_of(tags[i] & ~kPureFlag);
    }
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) {
      if (present >> i & 1) entries_[places[i]] = entries[i], tags_[places[i]] = tags[i];
    }
    __syncthreads();
  }

  Entry* entries_;
  uint32_t* ends_;
  uint16_t* tags_;
};

// Groups a whole row that fits in the block, and returns this thread's samples.
template <typename Order>
__device__ __forceinline__ Batch<typename Order::Real> group_row(Ranker<Order>& ranker,
                                                                 const Samples& samples,
                                                                 int64_t row,
                                                                 uint32_t (&places)[kBatchSize]) {
  // The kernel that sorts bare values has only 40 registers for each thread.
  constexpr int kUnroll = std::is_floating_point_v<typename Order::Entry> ? 1 : 2;
  const RowReader<typename Order::Real, kUnroll> reader(samples, row);
  const auto batch = reader.read(threadIdx.x, blockDim.x, samples.count);
  if (row + kBlocksAhead < samples.rows) {
    prefetch_batches(RowReader<typename Order::Real>(samples, row + kBlocksAhead), 0,
                     samples.count);
  }
  auto sample = ~typename Order::Key{0};
  if (threadIdx.x < kWarpSize) {
    const uint32_t position = ranker.sample_position(samples.count);
    const auto value = reader.read_one(position);
    if (value == value) sample = Order::key(Order::entry(value, position));
  }
  typename Order::Entry entries[kBatchSize];
#pragma unroll
  for (int i = 0; i < kBatchSize; ++i) {
    entries[i] = Order::entry(batch.values[i], batch.position(i));
  }
  ranker.group(entries, batch.taking_part, sample, places);
  return batch;
}

}  // namespace highway_ext::histogram::cuda
