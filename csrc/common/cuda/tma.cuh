// Wrappers for Hopper's Tensor Memory Accelerator (TMA). One thread starts a copy into shared
// memory, and the bytes are counted on the mbarrier `arrived` as they land.
#pragma once

#include <cuda.h>

#include "common/cuda/ptx.cuh"

namespace highway_ext::ptx {

// Returns true in one lane of a converged warp. Unlike a test of the lane's index, it lets the
// compiler keep that lane's values in uniform registers, which TMA instructions need.
__device__ inline bool elect_sync() {
  uint32_t elected;
  asm volatile("{.reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one;}"
               : "=r"(elected));
  return elected != 0;
}

// TMA and wgmma see a thread's writes to shared memory only after this fence and a barrier.
__device__ inline void fence_proxy_async_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// TMA sees the writes to global memory that this thread has acquired only after this fence.
__device__ inline void fence_proxy_async_global() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

__device__ inline void prefetch_tensormap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Both addresses and the size must be multiples of 16 bytes.
__device__ inline void cp_async_bulk(uint32_t shared, const void* global, int bytes,
                                     const Mbarrier& arrived) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared),
      "l"(global), "r"(bytes), "r"(cvta_to_shared(&arrived))
      : "memory");
}

// Copies the other way.
__device__ inline void cp_async_bulk_to_global(void* global, uint32_t shared, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(global),
               "r"(shared), "r"(bytes)
               : "memory");
}

// Returns once this thread's copies have written global memory.
__device__ inline void cp_async_bulk_wait_all() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::: "memory");
}

// The address and the size must be multiples of 16 bytes.
__device__ inline void cp_async_bulk_prefetch_l2(const void* global, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
}

// Loads in TMA's im2col mode. It visits consecutive filter positions from `start`, which is
// (channel, x, y, image), and at each loads the pixel that is offset by (`across`, `down`).
__device__ inline void tma_load_im2col(uint32_t shared, const CUtensorMap& map, int4 start,
                                       int across, int down, const Mbarrier& arrived) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2,%3,%4,%5}], [%6], {%7,%8};" ::"r"(shared),
      "l"(&map), "r"(start.x), "r"(start.y), "r"(start.z), "r"(start.w),
      "r"(cvta_to_shared(&arrived)), "h"(static_cast<uint16_t>(across)),
      "h"(static_cast<uint16_t>(down))
      : "memory");
}

}  // namespace highway_ext::ptx
