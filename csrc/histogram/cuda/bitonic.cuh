// A slow sort of any size, in place, for the rare entries that counting cannot tell apart.
#pragma once

#include "histogram/cuda/block.cuh"

namespace highway_ext::histogram::cuda {

// Sorts with a whole block, or with one warp. An entry compares as its key does. Every comparison
// points the same way, so the entries that would pad `count` to a power of two need not exist.
template <bool kInWarp, typename Index, typename Entry>
__device__ __forceinline__ void bitonic_sort(Entry* entries, Index count) {
  const uint32_t threads = kInWarp ? kWarpSize : blockDim.x;
  for (Index run = 1; run < count; run *= 2) {
    for (Index distance = run; distance > 0; distance /= 2) {
#pragma unroll 1
      for (Index pair = kInWarp ? threadIdx.x % kWarpSize : threadIdx.x;; pair += threads) {
        const Index low = 2 * pair - (pair & (distance - 1));
        if (low >= count) break;
        const Index high = distance == run ? low ^ (2 * run - 1) : low + distance;
        if (high >= count) continue;
        const Entry first = entries[low], second = entries[high];
        if (second < first) entries[low] = second, entries[high] = first;
      }
      kInWarp ? __syncwarp() : __syncthreads();
    }
  }
}

}  // namespace highway_ext::histogram::cuda
