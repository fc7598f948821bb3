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

// Sorts a bucket that is too large for a Ranker, with one block and at any size. Most are only a
// little too large, and fit in the Ranker's shared memory.
template <typename Order>
__device__ __noinline__ void sort_in_place(typename Order::Entry* entries, uint32_t count) {
  using Entry = typename Order::Entry;
  if (count > Ranker<Order>::shared_bytes(blockDim.x) / sizeof(Entry)) {
    return bitonic_sort<Order, uint64_t>(entries, count);
  }
  Entry* copy = dynamic_shared<Entry>();
  for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) copy[i] = entries[i];
  __syncthreads();
  bitonic_sort<Order>(copy, count);
  for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) entries[i] = copy[i];
  __syncthreads();
}

// Prefetches `count` entries for a later block. This block's bucket starts at `first` of `total`.
template <typename Entry>
__device__ void prefetch_later_bucket(const Entry* entries, int64_t total, int64_t first,
                                      uint32_t count) {
  constexpr int kPerSector = 32 / sizeof(Entry);
  first += kBlocksAhead * kBatchSize * kFillSixteenths / 16 * blockDim.x;
  for (uint32_t i = threadIdx.x * kPerSector; i < count && first + i < total;
       i += blockDim.x * kPerSector) {
    ptx::prefetch_l2(entries + first + i);
  }
}

// Groups this block's bucket, which must fit.
template <typename Order>
__device__ __forceinline__ void group_bucket(Ranker<Order>& ranker,
                                             const Classes<typename Order::Key>& classes,
                                             const typename Order::Entry* bucket, uint32_t count,
                                             uint32_t (&places)[kBatchSize]) {
  using Key = typename Order::Key;
  const Key* splitter =
      classes.splitters + blockIdx.y * int64_t{classes.splitter_count} + blockIdx.x;
  const Key low = blockIdx.x > 0 ? splitter[-1] : 0, high = splitter[0];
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
