// Ranks or sorts a few thousand entries in shared memory.
//
// The entries are spread over more bins than there are entries, in the order of their keys. One
// round of counting groups them by bin, and an entry's rank is then its bin's start plus a count
// over its few neighbours. That is one pass where a radix sort needs eight. Each thread keeps its
// *items* in registers from their load to their ranks.
//
// There are three ways to spread them, and the first two give up if the entries crowd somewhere:
// - A bucket of a long row is so narrow that its keys usually lie evenly.
// - A short row is counted in 32 equal *cells* first, and each cell gets bins in proportion.
// - Sampled keys cut any distribution into segments (segments.cuh).
//
// A *pure* bin holds one key, and needs no comparisons. A short row's least key gets one, and so
// does each sampled key: any value that is common is sampled. A bin that still holds a crowd is
// sorted. The order within a bin depends on the atomics, but no result does.
#pragma once

#include <cfloat>

#include "common/cuda/numeric.cuh"
#include "histogram/cuda/bitonic.cuh"
#include "histogram/cuda/segments.cuh"
#include "histogram/orders.h"

namespace highway_ext::histogram::cuda {

// A block can do nothing until its entries arrive, so each prefetches for the block this many after
// it, which starts at about the time that it ends.
inline constexpr int kBlocksAhead = 500;

template <typename Order>
class Ranker {
  using Real = typename Order::Real;
  using Key = typename Order::Key;
  using Entry = typename Order::Entry;

 public:
  static constexpr int kItems = sizeof(Entry) == 4 ? 2 * kBatchSize : kBatchSize;
  static constexpr int kMostThreads = 4096 / kItems;
  static constexpr int kResidentBlocks = kMaxThreads / kMostThreads;

  HIGHWAY_INLINE static int shared_bytes(int threads) {
    return threads * kBytesPerThread + kRun * sizeof(Entry) + kWarpSize * sizeof(uint32_t);
  }

  // Returns the most entries that a block can rank.
  static int capacity(const Context& context) {
    const int fit = (context.device.shared_bytes - kFixedSharedBytes) / kBytesPerThread;
    return context.cramped ? 512 : std::min(fit / kWarpSize * kWarpSize, kMostThreads) * kItems;
  }

  static int threads_for(int size) { return round_up(ceil_div(size, kItems), kWarpSize); }

  // The position, among `size`, that this thread of the first warp should sample.
  __device__ static uint32_t sample_position(uint32_t size) {
    return (threadIdx.x * size + PositionHash::below(size, threadIdx.x)) / kSamples;
  }

  // The position of an item among the block's. Those of a batch are a warp's width apart.
  __device__ static uint32_t position_of(int item) {
    return item / kBatchSize * kBatchSize * blockDim.x + batch_start() +
           item % kBatchSize * kWarpSize;
  }

  __device__ explicit Ranker(uint32_t size) : size_(size) {}

  // Calls visit(first item) for each batch that any thread of the warp has an item in.
  template <typename Visit>
  __device__ __forceinline__ void each_batch(Visit visit) const {
#pragma unroll
    for (int first = 0; first < kItems; first += kBatchSize) {
      if (warp_start(first) < size_) visit(first);
    }
  }

  // Calls visit(item) for the items of those batches.
  template <typename Visit>
  __device__ __forceinline__ void each(Visit visit) const {
    each_batch([&](int first) {
#pragma unroll
      for (int i = first; i < first + kBatchSize; ++i) visit(i);
    });
  }

  // For keys above `low` and up to `high`.
  __device__ __forceinline__ bool spread_evenly(Key low, Key high) {
    const Real origin = value_of_key<Order>(low), end = value_of_key<Order>(high);
    if (!is_finite(end - origin)) return false;
    const float scale = __fdividef(
        1, Order::kSplit ? static_cast<float>(high - low) : static_cast<float>(end - origin));
    const float last = bin_count() - 1;
    clear();
    each([&](int i) {
      constexpr float kShift = 0x1p23F;  // Adding it leaves the floor in the low bits.
      const float above = Order::kSplit ? static_cast<float>(Order::key(items[i]) - low)
                                        : static_cast<float>(Order::value(items[i]) - origin);
      words_[i] = __float_as_uint(__fmaf_rd(__saturatef(above * scale), last, kShift)) % kHalf;
    });
    __syncthreads();
    return !__syncthreads_or(claim(present) > kCrowd);
  }

  __device__ __forceinline__ bool spread_by_cells() {
    __shared__ uint32_t cell_counts[kWarpSize + 1];  // The last is for absent items.
    Extremes<Real> extremes;
    each([&](int i) {
      const Real value = has(present, i) ? Order::value(items[i]) : NAN;
      extremes.include({value, value});
    });
    clear();
    if (threadIdx.x < kWarpSize) cell_counts[threadIdx.x] = 0;
    merge_in_block(extremes);
    const auto range = static_cast<float>(extremes.high - extremes.low);
    if (!(range < INFINITY)) return false;

    // A float from 32 to 64 has a cell in its first five bits. Cell 0 is for the least value.
    const float scale = fminf(__fdividef(kWarpSize - 1.01F, range), FLT_MAX);
    each([&](int i) {
      const Real above = Order::value(items[i]) - extremes.low;
      const uint32_t own = __float_as_uint(fmaf(above, scale, kWarpSize + 1));
      const uint32_t hash = Order::kSplit ? static_cast<uint32_t>(Order::key(items[i])) : 0;
      words_[i] = above == 0 ? hash >> 32 - kCellBits : own % (kWarpSize * kCellWidth);
      pure_ |= above == 0 && !Order::kSplit ? 1u << i : 0;
      atomicAdd(cell_counts + (has(present, i) ? words_[i] / kCellWidth : kWarpSize), 1u);
    });
    pure_ &= present;
    __syncthreads();

    const uint32_t lane = threadIdx.x % kWarpSize;
    const uint32_t count = lane > 0 || Order::kSplit ? cell_counts[lane] : 0;
    const uint32_t through = sum_through_lane(count);
    const uint32_t total = __shfl_sync(~0u, through, kWarpSize - 1);
    if (__any_sync(~0u, lane > 0 && count > total - total / 4 + kCrowd)) return false;
    const float bins_for_each = __fdividef(bin_count() - kWarpSize - 1, max(total, 1u));
    const uint32_t start = __float2uint_rz((through - count) * bins_for_each) + lane;
    const uint32_t end = __float2uint_rz(through * bins_for_each) + lane + 1;
    each([&](int i) {
      const uint32_t cell =
          __shfl_sync(~0u, start * kCellWidth + end - start, words_[i] / kCellWidth);
      words_[i] = cell / kCellWidth + words_[i] % kCellWidth * (cell % kCellWidth) / kCellWidth;
    });
    return !__syncthreads_or(claim_with_pure() > kCrowd);
  }

  // The first warp calls `sample` for a key.
  template <typename Sample>
  __device__ __forceinline__ void spread_by_samples(Sample sample) {
    __shared__ Segments<Order> segments;
    const int segment_bins = bin_count() / (kSamples + 1);
    clear();
    if (threadIdx.x < kSamples) segments.build(sample(), segment_bins);
    __syncthreads();
    pure_ = 0;
    each([&](int i) {
      bool is_pure = false;
      words_[i] = segments.bin_of(items[i], segment_bins, is_pure);
      pure_ |= is_pure && !Order::kSplit ? 1u << i : 0;
    });
    pure_ &= present;
    is_crowded_ = __syncthreads_or(claim_with_pure() > kCrowd);
  }

  // Finds the rank of each item that has been spread: how many keys are less than or equal to its
  // own. After this, `bins` is free. An absent item's rank is some number up to kNeighbours.
  __device__ __forceinline__ void find_ranks() {
    Entry greater;
    memset(&greater, 0xff, sizeof(greater));
    group(greater);
    // An item whose rank is found early is given an empty bin that starts there.
    if (pure_ != 0) {
      each([&](int i) {
        words_[i] = has(pure_, i) ? words_[i] % kHalf + words_[i] / kHalf : words_[i];
      });
    }
    if (is_crowded_) {
      each([&](int i) {
        if (is_crowd(words_[i])) words_[i] = rank_in_crowd(words_[i], items[i]);
      });
    }
    each_batch([&](int batch) {
#pragma unroll
      for (int first = batch; first < batch + kBatchSize; first += kAtOnce) {
        uint32_t counted[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const uint32_t word = words_[first + i];
          counted[i] = count_from(word % kHalf, word >= 3 * kHalf, items[first + i], greater);
        }
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const uint32_t word = words_[first + i];
          if (word >= (kNeighbours + 1) * kHalf) {
            uint32_t next = word % kHalf + kNeighbours;
#pragma unroll 1
            do {
              counted[i] += count_from(next, /*all=*/true, items[first + i], greater);
            } while ((next += kNeighbours) < word % kHalf + word / kHalf);
          }
          words_[first + i] = word % kHalf + counted[i];
        }
      }
    });
  }

  __device__ uint32_t rank(int item) const { return words_[item]; }

  // Puts the values that have been spread into `entries`, in order. It synchronises.
  //
  // Once they are grouped, each is within a few places of its own. So each thread takes a run of
  // them, and a few rounds of odd-even transposition finish the job.
  __device__ __forceinline__ void sort() {
    group(INFINITY);
    using Run = Vector<Entry, kRun>;
    const uint32_t runs = ceil_div(count(), kRun);
    const bool has_run = threadIdx.x < runs;
    Run* const own = reinterpret_cast<Run*>(entries()) + threadIdx.x;
    auto* const ends = reinterpret_cast<Vector<Entry, 2>*>(bins()) + threadIdx.x;
    Run run{};
    if (has_run) run = *own;
    const auto order_pairs = [&](int first) {
#pragma unroll
      for (int i = first; i + 1 < kRun; i += 2) {
        const Entry least = fmin(run[i], run[i + 1]);
        run[i + 1] = fmax(run[i], run[i + 1]), run[i] = least;
      }
    };
    bool is_mixed;
    do {
      is_mixed = false;
      if (has_run) order_pairs(0), *ends = {{run[0], run[kRun - 1]}};
      __syncthreads();
      if (has_run) {
        if (threadIdx.x > 0) run[0] = fmax(run[0], ends[-1][1]);
        if (threadIdx.x + 1 < runs) run[kRun - 1] = fmin(run[kRun - 1], ends[1][0]);
        order_pairs(1);
#pragma unroll
        for (int i = 0; i < kRun; i += 2) is_mixed |= run[i] > run[i + 1];
      }
    } while (__syncthreads_or(is_mixed));
    if (has_run) *own = run;
    __syncthreads();
  }

  __device__ static bool has(uint32_t bits, int item) { return (bits >> item & 1) != 0; }

  // Returns how many items are present in the block, once they are ranked or sorted.
  __device__ static uint32_t& count() {
    __shared__ uint32_t total;
    return total;
  }

  // Each has room for every item, and the two together have room for a double for each.
  __device__ static Entry* entries() { return dynamic_shared<Entry>(); }
  __device__ static uint32_t* bins() {
    return dynamic_shared<uint32_t>((blockDim.x * kItems + kRun) * sizeof(Entry));
  }

  Entry items[kItems] = {};
  uint32_t present = 0;  // a bit for each

 private:
  static constexpr int kSamples = Segments<Order>::kSamples;
  static constexpr int kCellBits = 18;
  static constexpr uint32_t kCellWidth = 1 << kCellBits;
  // Each thread looks after a run of bins. It is an odd number of uint4, so banks do not conflict.
  static constexpr int kBinsPerThread = kItems + 4;
  static constexpr int kBytesPerThread = kItems * sizeof(Entry) + kBinsPerThread * sizeof(uint32_t);
  static constexpr uint32_t kCrowd = 24;  // entries in one bin that make sampling worth its cost
  static constexpr int kNeighbours = 4;   // that are compared together
  static constexpr int kAtOnce = 4;       // items whose loads overlap

  static constexpr int kRun = kItems + kItems / 4;  // likewise an odd number of uint4
  static_assert(kRun >= kNeighbours);

  // An item's word has two halves. While the items are spread, they are its bin and its *turn*: how
  // many came to that bin before it. Once they are grouped, they are the bin's start and its size.
  static constexpr uint32_t kHalf = 1 << 16;

  __device__ static uint32_t warp_start(int item) {
    return (item / kBatchSize * blockDim.x + threadIdx.x / kWarpSize * kWarpSize) * kBatchSize;
  }

  __device__ static uint32_t bin_count() { return kBinsPerThread * blockDim.x; }

  using OwnBins = Vector<uint32_t, kBinsPerThread>;
  __device__ static OwnBins& own_bins() { return reinterpret_cast<OwnBins*>(bins())[threadIdx.x]; }
  __device__ static void clear() { own_bins() = {}; }

  // Gives these items their turns, and returns the latest. The others go to a spare counter, since
  // an atomic that may be skipped costs a branch.
  __device__ __forceinline__ uint32_t claim(uint32_t chosen) {
    const uint32_t spare = bin_count() + threadIdx.x % kWarpSize;
    uint32_t latest = 0;
    each([&](int i) {
      const uint32_t turn = atomicAdd(bins() + (has(chosen, i) ? words_[i] : spare), 1u);
      words_[i] += has(chosen, i) ? turn * kHalf : 0, latest = max(latest, words_[i]);
    });
    return latest / kHalf;
  }

  // The same for every item. Those in one of the thread's pure bins share one atomic, or a row that
  // is half zeros would queue at one counter. Their turns do not count towards the latest.
  __device__ __forceinline__ uint32_t claim_with_pure() {
    uint32_t together = 0, bin = 0;
    if (pure_ != 0) {
      each([&](int i) { bin = has(pure_, i) ? words_[i] : bin; });
      each([&](int i) { together |= words_[i] == bin ? 1u << i : 0; });
      together &= pure_;
    }
    const uint32_t latest = claim(present & ~together);
    if (together != 0) {
      uint32_t word = bin + atomicAdd(bins() + bin, __popc(together)) * kHalf;
      each([&](int i) {
        if (has(together, i)) words_[i] = word, word += kHalf;
      });
    }
    return latest;
  }

  // Replaces each bin's count with its start and its size.
  __device__ __forceinline__ static void place_bins() {
    OwnBins counts = own_bins();
    uint32_t sum = 0;
#pragma unroll
    for (int i = 0; i < kBinsPerThread; ++i) sum += counts[i];
    uint32_t start = sum_before(sum);
#pragma unroll
    for (int i = 0; i < kBinsPerThread; ++i) {
      const uint32_t size = counts[i];
      counts[i] = start + size * kHalf, start += size;
    }
    own_bins() = counts;
    if (threadIdx.x == blockDim.x - 1) count() = start;
    __syncthreads();
  }

  // Stores the items in the order of their bins, and after them a run of guards.
  __device__ __forceinline__ void group(Entry guard) {
    place_bins();
    if (threadIdx.x < kRun) entries()[count() + threadIdx.x] = guard;
    each_batch([&](int first) {
      uint32_t found[kBatchSize];
#pragma unroll
      for (int i = 0; i < kBatchSize; ++i) found[i] = bins()[words_[first + i] % kHalf];
#pragma unroll
      for (int i = 0; i < kBatchSize; ++i) {
        Entry* const place = entries() + found[i] % kHalf + words_[first + i] / kHalf;
        if (has(present, first + i)) *place = items[first + i];
        words_[first + i] = has(present, first + i) ? found[i] : 0;
      }
    });
    __syncthreads();
    if (is_crowded_) sort_crowds();
  }

  // Each warp sorts those of its own bins that hold a crowd. Most hold only one key.
  __device__ __forceinline__ static void sort_crowds() {
    const uint32_t lane = threadIdx.x % kWarpSize;
    const uint32_t* words = bins() + (threadIdx.x - lane) * kBinsPerThread;
#pragma unroll 1
    for (int i = 0; i < kBinsPerThread; ++i, words += kWarpSize) {
      unsigned crowds = __ballot_sync(~0u, is_crowd(words[lane]));
#pragma unroll 1
      for (; crowds != 0; crowds &= crowds - 1) {
        const uint32_t word = words[__ffs(crowds) - 1], size = word / kHalf;
        Entry* const bin = entries() + word % kHalf;
        bool is_mixed = false;
#pragma unroll 1
        for (uint32_t at = lane; at < size; at += kWarpSize) is_mixed |= bin[at] != bin[0];
        __syncwarp();
        if (__any_sync(~0u, is_mixed)) bitonic_sort</*kInWarp=*/true>(bin, size);
      }
    }
    __syncthreads();
  }

  __device__ static bool is_crowd(uint32_t word) { return word / kHalf > kCrowd + 1; }

  // Returns the rank of an entry in a crowd's bin, once that is sorted.
  __device__ __forceinline__ static uint32_t rank_in_crowd(uint32_t word, Entry entry) {
    const uint32_t start = word % kHalf, end = start + word / kHalf;
    if (entries()[end - 1] == entry) return end;
    return first_where(start, end, [&](uint32_t at) { return entries()[at] > entry; });
  }

  // Counts those of kNeighbours entries from `first` that are at most `entry`, or without `all`, of
  // two. They may run past its bin, since later bins hold greater keys, and so do the guards.
  __device__ __forceinline__ static uint32_t count_from(uint32_t first, bool all, Entry entry,
                                                        Entry greater) {
    const Entry* neighbours = entries() + first;
    if constexpr (std::is_same_v<Entry, float>) {
      // Sums of floats take fewer instructions, and this start leaves the count in the low bits.
      float count = 0x1p23F;
#pragma unroll
      for (int i = 0; i < kNeighbours; ++i) {
        count += (i < 2 || all ? neighbours[i] : greater) <= entry ? 1.0F : 0.0F;
      }
      return __float_as_uint(count) - __float_as_uint(0x1p23F);
    } else {
      uint32_t count = 0;
#pragma unroll
      for (int i = 0; i < kNeighbours; ++i)
        count += (i < 2 || all ? neighbours[i] : greater) <= entry;
      return count;
    }
  }

  const uint32_t size_;  // Every item's position is below it.
  uint32_t pure_ = 0;    // a bit for each item
  bool is_crowded_ = false;
  uint32_t words_[kItems] = {};
};

// Reads and spreads a whole row that fits in the block. It calls visit(batch) for what it reads.
template <typename Order, typename Visit>
__device__ __forceinline__ void spread_row(Ranker<Order>& ranker, const Samples& samples,
                                           int64_t row, Visit visit) {
  using Reader = RowReader<typename Order::Real, /*kUnroll=*/1>;
  const Reader reader(samples, row);
  if (row + kBlocksAhead < samples.rows) {
    const Reader later(samples, row + kBlocksAhead);
    for (int first = 0; first < Ranker<Order>::kItems; first += kBatchSize) {
      prefetch_batches(later, first * blockDim.x, samples.count);
    }
  }
  ranker.each_batch([&](int first) {
    const auto batch = reader.read(ranker.position_of(first), kWarpSize, samples.count);
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) {
      ranker.items[first + i] = Order::entry(batch.values[i], batch.position(i));
    }
    ranker.present |= batch.taking_part << first;
    visit(batch);
  });
  if (ranker.spread_by_cells()) return;
  ranker.spread_by_samples([&] {
    const uint32_t position = ranker.sample_position(samples.count);
    const auto value = reader.read_one(position);
    return value == value ? Order::key(Order::entry(value, position)) : ~typename Order::Key{0};
  });
}

}  // namespace highway_ext::histogram::cuda
