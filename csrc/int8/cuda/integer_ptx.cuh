// PTX for 8-bit products and conversions. Weights are always int8; kSigned describes the input.
#pragma once

#include "common/cuda/ptx.cuh"

namespace highway_ext::ptx {

// Returns the value, but the compiler can move nothing that depends on it out of a loop.
__device__ inline int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Returns sum plus the dot product of four bytes. It runs on any card.
template <bool kSigned>
__device__ int dp4a(uint32_t input, uint32_t weights, int sum) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 610  // The P100 and Maxwell lack the instruction.
  using Input = std::conditional_t<kSigned, int8_t, uint8_t>;
  for (int shift = 0; shift < 32; shift += 8) {
    sum += static_cast<Input>(input >> shift) * static_cast<int8_t>(weights >> shift);
  }
#else
  if constexpr (kSigned) {
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(input), "r"(weights));
  } else {
    asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(input), "r"(weights));
  }
#endif
  return sum;
}

// Rounds two floats to even, saturates them, and shifts them in below `upper`'s two bytes. The
// assembler makes this one instruction.
template <bool kSigned>
__device__ uint32_t cvt_pack_sat(float first, float second, uint32_t upper) {
#define HIGHWAY_SATURATE(type)                                         \
  asm("{.reg .s32 a, b; cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2;" \
      " cvt.pack.sat." type ".s32.b32 %0, b, a, %0;}"                  \
      : "+r"(upper)                                                    \
      : "f"(first), "f"(second))
  if constexpr (kSigned) {
    HIGHWAY_SATURATE("s8");
  } else {
    HIGHWAY_SATURATE("u8");
  }
#undef HIGHWAY_SATURATE
  return upper;
}

// Loads four matrices of 8 rows of 16 bytes. Lane i gives the address of row i % 8 of matrix i / 8.
__device__ inline uint4 ldmatrix_x4(const void* row) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(cvta_to_shared(row))
               : "memory");
  return words;
}

// sums (16 x 8) += input (16 x 32) weights (32 x 8)
template <bool kSigned>
__device__ void mma_sync_int8(int* sums, const uint4& input, const uint2& weights) {
#define HIGHWAY_MMA(type)                                             \
  asm("mma.sync.aligned.m16n8k32.row.col.s32." type                   \
      ".s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])    \
      : "r"(input.x), "r"(input.y), "r"(input.z), "r"(input.w), "r"(weights.x), "r"(weights.y))
  if constexpr (kSigned) {
    HIGHWAY_MMA("s8");
  } else {
    HIGHWAY_MMA("u8");
  }
#undef HIGHWAY_MMA
}

// sums (8 x 8) += input (8 x 16) weights (16 x 8). Like ldmatrix, it needs only Turing.
template <bool kSigned>
__device__ void mma_sync_int8(int* sums, uint32_t input, uint32_t weights) {
#define HIGHWAY_MMA(type)                                                                  \
  asm("mma.sync.aligned.m8n8k16.row.col.s32." type ".s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};" \
      : "+r"(sums[0]), "+r"(sums[1])                                                       \
      : "r"(input), "r"(weights))
  if constexpr (kSigned) {
    HIGHWAY_MMA("s8");
  } else {
    HIGHWAY_MMA("u8");
  }
#undef HIGHWAY_MMA
}

// Predicated moves of 16 bytes, which leave their target unchanged unless `wanted`. With no branch
// around them, the assembler can spread them among a loop's products.

template <bool kCached>
__device__ void cp_async_if(bool wanted, void* shared, const void* global) {
#define HIGHWAY_COPY(cache)                                               \
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p cp.async." cache  \
               ".shared.global [%1], [%2], 16;}" ::"r"(uint32_t{wanted}), \
               "r"(cvta_to_shared(shared)), "l"(global)                   \
               : "memory")
  if constexpr (kCached) {
    HIGHWAY_COPY("ca");
  } else {
    HIGHWAY_COPY("cg");
  }
#undef HIGHWAY_COPY
}

// It runs on any card.
__device__ inline void ld_global_if(bool wanted, uint4& value, const void* global) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %4, 0; @p ld.global.v4.b32 {%0,%1,%2,%3}, [%5];}"
               : "+r"(value.x), "+r"(value.y), "+r"(value.z), "+r"(value.w)
               : "r"(uint32_t{wanted}), "l"(global));
}

// Stores four copies of `word`. It runs on any card.
__device__ inline void st_shared_if(bool wanted, void* shared, uint32_t word) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.shared.v4.b32 [%1], {%2,%2,%2,%2};}" ::"r"(
          uint32_t{wanted}),
      "r"(cvta_to_shared(shared)), "r"(word)
      : "memory");
}

}  // namespace highway_ext::ptx
