// Brings one bucket of a long row into order: in a Ranker if it fits, and otherwise by sorting.
#pragma once

#include "histogram/cuda/classes.cuh"
#include "histogram/cuda/ranker.cuh"

namespace highway_ext::histogram::cuda {

// Every comparison points the same way, so the entries that would pad `count` to a power of two
// need not exist.
template <typename Order, typename Index>
__device__ __forceinline__ void bitonic_sort(typename Order::Entry* entries, Index count) {
  for (Index run = 1; run < count; run *= 2) {
    for (Index distance = run; distance > 0; distance /= 2) {
      for (Index pair = threadIdx.x;; pair += blockDim.x) {
        const Index low = 2 * pair - (pair & (distance - 1));
        if (low >= count) break;
        const Index high = distance == run ? low ^ (2 * run - 1) : low + distance;
        if (high >= count) continue;
        const auto first = entries[low], second = entries[high];
        if (Order::key(second) < Order::key(first)) entries[low] = second, entries[high] = first;
      }
      __syncthreads();
    }
  }
}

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
  fits ? bitonic_sort<Order>(dynamic_shared<Entry>(), count)
       : bitonic_sort<Order, uint64_t>(spare, count);
  return copy;
}

// This block's bucket of the last level.
struct Bucket {
  int row;
  uint32_t start;
  uint32_t count;

  __device__ explicit Bucket(const Level& level)
      : row(level.row_of(blockIdx.y)),
        start(level.starts[level.place_of(blockIdx.y, 2 * blockIdx.x)]),
        count(level.ends[level.place_of(blockIdx.y, 2 * blockIdx.x)] - start) {}

  __device__ bool overflows() const { return count > kBatchSize * blockDim.x; }
  __device__ int64_t offset(const Level& level) const { return row * level.count + start; }
};

// Prefetches as many entries as this block has, for a later block.
template <typename Entry>
__device__ void prefetch_later_bucket(const Entry* entries, const Level& level, const Bucket& own) {
  constexpr int kPerSector = 32 / sizeof(Entry);
  const int64_t total = level.row_of(gridDim.y) * level.count, count = own.count;
  const int64_t first =
      own.offset(level) + kBlocksAhead * kBatchSize * kFillSixteenths / 16 * blockDim.x;
  for (uint32_t i = threadIdx.x * kPerSector; i < count && first + i < total;
       i += blockDim.x * kPerSector) {
    ptx::prefetch_l2(entries + first + i);
  }
}

// Groups this block's bucket, which must fit.
template <typename Order>
__device__ __forceinline__ void group_bucket(Ranker<Order>& ranker, const Level& level,
                                             const typename Order::Entry* bucket, uint32_t count,
                                             uint32_t (&places)[kBatchSize]) {
  using Key = typename Order::Key;
  const bool is_lowest = blockIdx.x == 0 && blockIdx.y % level.parts_in_row == 0;
  const Key low = is_lowest ? 0 : level.splitter<Key>(blockIdx.y, static_cast<int>(blockIdx.x) - 1);
  const Key high = level.splitter<Key>(blockIdx.y, blockIdx.x);
  typename Order::Entry entries[kBatchSize] = {};
  uint32_t present = 0;
#pragma unroll
  for (int i = 0; i < kBatchSize; ++i) {
    const uint32_t at = i * blockDim.x + threadIdx.x;
    if (at < count) entries[i] = bucket[at], present |= 1u << i;
  }
  if (ranker.group_evenly(entries, present, low, high, places)) return;
  const Key sample =
      threadIdx.x < kWarpSize ? Order::key(bucket[ranker.sample_position(count)]) : 0;
  ranker.group(entries, present, sample, places);
}

}  // namespace highway_ext::histogram::cuda
