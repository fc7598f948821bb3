// What the histogram kernels do as a whole block, whose size is any number of warps.
#pragma once

#include <algorithm>

#include "common/cuda/assert.cuh"
#include "common/cuda/launch.cuh"
#include "common/cuda/ptx.cuh"
#include "histogram/cuda/paths.h"
#include "histogram/rows.h"

namespace highway_ext::histogram::cuda {

inline constexpr int kMaxThreads = 1024;
// The most that a launch can have along y, which is where rows go.
inline constexpr int64_t kMaxGridRows = 65535;
// The most blocks in a launch where each has a row to itself.
inline constexpr int64_t kMaxBlocks = 1 << 30;
// What a kernel's fixed shared variables may take out of the block's share.
inline constexpr int kFixedSharedBytes = 3072;

// Returns how many threads read `count` samples in one batch each, but no more than `most`.
inline int threads_for(int64_t count, int most) {
  return static_cast<int>(
      std::min<int64_t>(round_up(ceil_div(count, kBatchSize), kWarpSize), most));
}

template <typename T>
__device__ T* dynamic_shared(size_t byte_offset = 0) {
  extern __shared__ __align__(16) char memory[];
  return reinterpret_cast<T*>(memory + byte_offset);
}

__device__ inline bool is_in_last_warp() { return threadIdx.x >= blockDim.x - kWarpSize; }

__device__ __forceinline__ void assert_no_nan(bool none, int64_t row) {
  HIGHWAY_DEVICE_CHECK(none,
                       "match_histograms: x holds NaN, which the result's integer dtype cannot "
                       "hold. Pass a nodata= to stand for it, or a floating dtype=.",
                       "match_histograms: x holds NaN in row %lld\n", static_cast<long long>(row));
}

// For a row that has samples. `has_samples` says whether its reference and any source have too.
__device__ __forceinline__ void assert_has_samples(const MatchArgs& args, int64_t row,
                                                   bool has_samples) {
  HIGHWAY_DEVICE_CHECK(has_samples || args.keep_empty,
                       "match_histograms: every sample of reference, or every sample of source, is "
                       "masked, NaN or nodata in a row where x has samples. Pass empty='keep' to "
                       "leave such rows as they are.",
                       "match_histograms: there is no sample for row %lld of x\n",
                       static_cast<long long>(args.input.first_row + row));
}

// Asserts what the CPU checks before it matches a row, of which `count` samples take part. One
// thread calls this.
__device__ __forceinline__ void assert_matchable(const MatchArgs& args, int64_t row, uint32_t count,
                                                 bool empty_reference) {
  assert_has_samples(args, row, !empty_reference || count == 0);
  // With no mask and no nodata, only a NaN takes no part, so the count shows whether there is one.
  if (args.refuses_nan && args.input.mask.data == nullptr) {
    assert_no_nan(count == args.input.count, args.input.first_row + row);
  }
}

// Merges the extremes of lanes that are a multiple of `period` apart, which is a power of two.
template <typename Real>
__device__ __forceinline__ void merge_in_warp(Extremes<Real>& extremes, int period = 1) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    if (distance < period) break;
    extremes.include({__shfl_xor_sync(~0u, extremes.low, distance),
                      __shfl_xor_sync(~0u, extremes.high, distance)});
  }
}

// The first `warps` warps get the result. It synchronises once, and the block must do so again
// before the next call.
template <typename Real>
__device__ __forceinline__ void merge_in_block(Extremes<Real>& extremes, int warps = kWarpSize) {
  __shared__ Real lows[kMaxThreads / kWarpSize], highs[kMaxThreads / kWarpSize];
  const unsigned lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  merge_in_warp(extremes);
  if (lane == 0) lows[warp] = extremes.low, highs[warp] = extremes.high;
  __syncthreads();
  if (warp >= warps) return;
  if (lane < blockDim.x / kWarpSize) extremes = {lows[lane], highs[lane]};
  merge_in_warp(extremes);
}

// The sum of `value` over the warp's lanes up to and including this one.
__device__ inline uint32_t sum_through_lane(uint32_t value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const uint32_t earlier = __shfl_up_sync(~0u, value, distance);
    if (threadIdx.x % kWarpSize >= distance) value += earlier;
  }
  return value;
}

// The sum of `value` over the threads before this one. It synchronises once, and the block must do
// so again before the next call.
__device__ inline uint32_t sum_before(uint32_t value) {
  __shared__ uint32_t warp_sums[kMaxThreads / kWarpSize];
  const unsigned lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const uint32_t within_warp = sum_through_lane(value);
  if (lane == kWarpSize - 1) warp_sums[warp] = within_warp;
  __syncthreads();
  const uint32_t earlier_warps = sum_through_lane(lane < warp ? warp_sums[lane] : 0);
  return __shfl_sync(~0u, earlier_warps, kWarpSize - 1) + within_warp - value;
}

// Replaces each count with the sum up to and including it. It synchronises before and after.
__device__ inline void accumulate_in_place(uint32_t* counts, uint32_t size) {
  __syncthreads();
  // An odd stride meets no bank conflict. One warp is enough for the usual 256 bins.
  constexpr uint32_t kFew = 9;
  if (size <= kFew * kWarpSize) {
    if (threadIdx.x < kWarpSize) {
      uint32_t* const own = counts + threadIdx.x * kFew;
      const int left = size - threadIdx.x * kFew;
      uint32_t sums[kFew], sum = 0;
#pragma unroll
      for (int i = 0; i < kFew; ++i) sums[i] = sum += i < left ? own[i] : 0;
      const uint32_t before = sum_through_lane(sum) - sum;
#pragma unroll
      for (int i = 0; i < kFew; ++i) {
        if (i < left) own[i] = before + sums[i];
      }
    }
    return __syncthreads();
  }
  const uint32_t each = ceil_div(size, blockDim.x) | 1;
  const uint32_t begin = threadIdx.x * each, end = min(begin + each, size);
  uint32_t sum = 0;
#pragma unroll 4
  for (uint32_t i = begin; i < end; ++i) sum += counts[i];
  sum = sum_before(sum);
#pragma unroll 4
  for (uint32_t i = begin; i < end; ++i) counts[i] = sum += counts[i];
  __syncthreads();
}

// Returns a bit for each lane that has this lane's `index` and is also `grouping`. The whole warp
// calls this. Such lanes share one atomic, or a row that is half zeros would queue at one counter.
__device__ __forceinline__ unsigned peers_of(uint32_t index, bool grouping) {
  const unsigned own = 1u << threadIdx.x % kWarpSize;
#if __CUDA_ARCH__ >= 700
  const unsigned peers = __match_any_sync(~0u, grouping ? index : ~0u);
  return grouping ? peers : own;
#else
  return own;
#endif
}

__device__ __forceinline__ unsigned peers_before(unsigned peers) {
  return __popc(peers & ((1u << threadIdx.x % kWarpSize) - 1));
}

// Adds one to counters[index], in global memory, for each lane that is `counting`. The whole warp
// calls this. A lane sets `crowded` if others are likely to have the same index.
__device__ __forceinline__ void count_one(uint32_t* counters, uint32_t index, bool counting,
                                          bool crowded) {
  const unsigned peers = peers_of(index, counting && crowded);
  if (counting && peers_before(peers) == 0) atomicAdd(counters + index, __popc(peers));
}

// Where this thread's batch starts among its block's, if its samples are a warp's width apart.
// Their offsets are then constants.
__device__ inline uint32_t batch_start() {
  return threadIdx.x / kWarpSize * kWarpSize * kBatchSize + threadIdx.x % kWarpSize;
}

// Returns a bit for each sample of such a batch that is less than `left` from its start.
__device__ inline uint32_t batch_within(int left) {
  return (1u << clamp((left + kWarpSize - 1) >> 5, 0, kBatchSize)) - 1;
}

// Prefetches into L2 the samples that the block's next batches will read.
template <typename Reader>
__device__ void prefetch_batches(const Reader& reader, int64_t first, int64_t end) {
  const int64_t position = first + threadIdx.x * kBatchSize;
  const void* address = reader.plain_address(position);
  if (address != nullptr && position < end) ptx::prefetch_l2(address);
}

// The samples of a row that one of its blocks works on.
struct Span {
  int64_t begin;
  int64_t end;

  __device__ static Span of_block(int64_t length, int64_t row_count) {
    return {blockIdx.x * length, min((blockIdx.x + 1) * length, row_count)};
  }

  // Calls visit(batch), the same number of times in every thread.
  template <typename Real, typename Visit>
  __device__ __forceinline__ void read(const RowReader<Real>& reader, Visit visit) const {
    for (int64_t at = begin; at < end; at += kBatchSize * blockDim.x) {
      prefetch_batches(reader, at + kBatchSize * blockDim.x, end);
      visit(reader.read(at + threadIdx.x, blockDim.x, end));
    }
  }
};

// Returns a span length that is a multiple of `unit`, and gives each SM about `blocks` blocks.
inline int64_t span_length(const Samples& samples, int64_t unit, int blocks, const Device& device) {
  const int64_t per_row = std::max<int64_t>(device.multiprocessors * blocks / samples.rows, 1);
  return ceil_div(ceil_div(samples.count, static_cast<int>(per_row)), static_cast<int>(unit)) *
         unit;
}

}  // namespace highway_ext::histogram::cuda
