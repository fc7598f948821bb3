// Brings one bucket of a long row into order: in a Ranker if it fits, and otherwise by sorting.
#pragma once

#include "histogram/cuda/classes.cuh"
#include "histogram/cuda/ranker.cuh"

namespace highway_ext::histogram::cuda {

// Returns a sorted copy of a bucket that is too large for a Ranker. One block makes it, at any
// size. Most such buckets are only a little too large, and the copy is then in the Ranker's shared
// memory. Otherwise it is in `spare`, which may be the bucket itself.
template <typename Order>
__device__ __noinline__ const typename Order::Entry* sorted_copy(
    const typename Order::Entry* bucket, uint32_t count, typename Order::Entry* spare) {
  using Entry = typename Order::Entry;
  const bool fits = count <= Ranker<Order>::shared_bytes(blockDim.x) / sizeof(Entry);
  Entry* copy = fits ? dynamic_shared<Entry>() : spare;
  for (uint64_t i = threadIdx.x; i < count && copy != bucket; i += blockDim.x) copy[i] = bucket[i];
  __syncthreads();
  fits ? bitonic_sort</*kInWarp=*/false>(dynamic_shared<Entry>(), count)
       : bitonic_sort</*kInWarp=*/false, uint64_t>(spare, count);
  return copy;
}

// This block's bucket of the last level.
struct Bucket {
  int row;
  int part;
  uint32_t start;
  uint32_t count;

  static dim3 blocks_for(const Level& level, int rows) {
    return dim3(level.fan, level.parts_in_row, rows);
  }

  __device__ explicit Bucket(const Level& level)
      : row(blockIdx.z),
        part(row * level.parts_in_row + blockIdx.y),
        start(level.starts[level.place_of(part, 2 * blockIdx.x)]),
        count(level.ends[level.place_of(part, 2 * blockIdx.x)] - start) {}

  template <typename Order>
  __device__ bool overflows() const {
    return count > Ranker<Order>::kItems * blockDim.x;
  }
  __device__ int64_t offset(const Level& level) const { return row * level.count + start; }
};

// Prefetches as many entries as this block has, for a later block.
template <typename Entry>
__device__ void prefetch_later_bucket(const Entry* entries, const Level& level, const Bucket& own) {
  constexpr int kPerSector = 32 / sizeof(Entry);
  const int64_t first = own.offset(level) + kBlocksAhead * level.mean_bucket;
  if (first + own.count > gridDim.z * level.count) return;
#pragma unroll 1
  for (uint32_t i = threadIdx.x * kPerSector; i < own.count; i += blockDim.x * kPerSector) {
    ptx::prefetch_l2(entries + first + i);
  }
}

// Reads and spreads this block's bucket, which must fit.
template <typename Order>
__device__ __forceinline__ void spread_bucket(Ranker<Order>& ranker, const Level& level,
                                              const typename Order::Entry* bucket,
                                              const Bucket& own) {
  using Key = typename Order::Key;
  const bool is_lowest = blockIdx.x == 0 && blockIdx.y == 0;
  const Key low = is_lowest ? 0 : level.splitter<Key>(own.part, static_cast<int>(blockIdx.x) - 1);
  const Key high = level.splitter<Key>(own.part, blockIdx.x);
#pragma unroll
  for (int first = 0; first < Ranker<Order>::kItems; first += kBatchSize) {
    const auto* from = bucket + ranker.position_of(first);
    const int left = own.count - ranker.position_of(first);
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) {
      if (i * kWarpSize < left) ranker.items[first + i] = from[i * kWarpSize];
    }
    ranker.present |= batch_within(left) << first;
  }
  if (ranker.spread_evenly(low, high) || ranker.spread_by_cells()) return;
  ranker.spread_by_samples([&] { return Order::key(bucket[ranker.sample_position(own.count)]); });
}

}  // namespace highway_ext::histogram::cuda
