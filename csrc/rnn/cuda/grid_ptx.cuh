// Wrappers for the PTX instructions that only the grid path uses. They need Turing.
#pragma once

#include "common/cuda/ptx.cuh"

namespace highway_ext::ptx {

// As mma_sync for float16, with half of its k.
__device__ inline void mma_sync_m16n8k8(float4& sum, const uint2& a, uint32_t b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
      " {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
      : "+f"(sum.x), "+f"(sum.y), "+f"(sum.z), "+f"(sum.w)
      : "r"(a.x), "r"(a.y), "r"(b));
}

// Counts the warp at a named barrier, without waiting.
__device__ inline void bar_arrive(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Stores that another block may poll for, and predicated loads to poll with. Each aligned 8 bytes
// are atomic.
__device__ inline void st_relaxed(void* global, uint32_t value) {
  asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(global), "r"(value) : "memory");
}

__device__ inline void st_relaxed(void* global, const uint2& value) {
  asm volatile(
      "{.reg .b64 whole; mov.b64 whole, {%1,%2}; st.relaxed.gpu.global.b64 [%0], whole;}" ::"l"(
          global),
      "r"(value.x), "r"(value.y)
      : "memory");
}

__device__ inline void st_relaxed(void* global, const uint4& value) {
  asm volatile(
      "{.reg .b64 low, high; mov.b64 low, {%1,%2}; mov.b64 high, {%3,%4};"
      " st.relaxed.gpu.global.v2.b64 [%0], {low, high};}" ::"l"(global),
      "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w)
      : "memory");
}

__device__ inline void ld_relaxed_if(bool wanted, uint32_t& value, const void* global) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p ld.relaxed.gpu.global.b32 %0, [%2];}"
               : "+r"(value)
               : "r"(uint32_t{wanted}), "l"(global)
               : "memory");
}

__device__ inline void ld_relaxed_if(bool wanted, uint64_t& value, const void* global) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p ld.relaxed.gpu.global.b64 %0, [%2];}"
               : "+l"(value)
               : "r"(uint32_t{wanted}), "l"(global)
               : "memory");
}

__device__ inline void ld_relaxed_if(bool wanted, uint64_t (&values)[2], const void* global) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.relaxed.gpu.global.v2.b64 {%0,%1}, [%3];}"
      : "+l"(values[0]), "+l"(values[1])
      : "r"(uint32_t{wanted}), "l"(global)
      : "memory");
}

// Any function of three words' bits. Its table is its value for kLop3A, kLop3B and kLop3C. Written
// in C++, a function of which one bit is used would become several instructions on predicates.
inline constexpr int kLop3A = 0xf0, kLop3B = 0xcc, kLop3C = 0xaa;

template <int kTable>
__device__ uint32_t lop3(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, %4;" : "=r"(result) : "r"(a), "r"(b), "r"(c), "n"(kTable));
  return result;
}

}  // namespace highway_ext::ptx
