// Hopper's asynchronous products, for 8-bit operands. All four warps of a warpgroup call these
// together. Weights are always int8; kSigned describes the input.
#pragma once

#include "common/cuda/ptx.cuh"

namespace highway_ext::ptx {

// A swizzled matrix in shared memory, with rows of kPitch bytes. The swizzle follows the address,
// so a matrix may start on any row of a larger one, and on any 32 bytes of that row.
template <int kPitch>
struct SharedMatrix {
  uint32_t start;  // in units of 16 bytes

  __device__ SharedMatrix operator+(int bytes) const {
    return {start + static_cast<uint32_t>(bytes) / 16};
  }

  __device__ uint64_t descriptor() const {
    constexpr uint64_t kSwizzle = kPitch == 128 ? 1 : kPitch == 64 ? 2 : 3;
    constexpr uint64_t kEightRows = 8 * kPitch / 16;
    return kSwizzle << 62 | kEightRows << 32 | start;
  }
};

// A matrix that is not swizzled: blocks of 8 rows of 16 bytes, each block in one run of memory.
struct BlockMatrix {
  uint32_t start;  // in units of 16 bytes; the upper half says how far the next block along is
  uint32_t down;   // how far the next block down is

  __device__ uint64_t descriptor() const { return uint64_t{down} << 32 | start; }
};

// Goes before the first product that uses registers which other instructions have touched.
__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the latest kPending commits.
template <int kPending>
__device__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler does not know that products are asynchronous. This keeps it from moving a use of
// their registers across a wait.
template <int kCount>
__device__ void pin(int (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

// clang-format off
#define HIGHWAY_SUMS_4(i) "+r"(sums[i]), "+r"(sums[i + 1]), "+r"(sums[i + 2]), "+r"(sums[i + 3])
#define HIGHWAY_SUMS_16(i) \
  HIGHWAY_SUMS_4(i), HIGHWAY_SUMS_4(i + 4), HIGHWAY_SUMS_4(i + 8), HIGHWAY_SUMS_4(i + 12)
#define HIGHWAY_SUMS_32(i) HIGHWAY_SUMS_16(i), HIGHWAY_SUMS_16(i + 16)
#define HIGHWAY_SUMS_64(i) HIGHWAY_SUMS_32(i), HIGHWAY_SUMS_32(i + 32)
#define HIGHWAY_TEN(t) \
  "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define HIGHWAY_FIRST_30 HIGHWAY_TEN() HIGHWAY_TEN(1) HIGHWAY_TEN(2)
#define HIGHWAY_FIRST_60 HIGHWAY_FIRST_30 HIGHWAY_TEN(3) HIGHWAY_TEN(4) HIGHWAY_TEN(5)
#define HIGHWAY_FIRST_120 HIGHWAY_FIRST_60 \
  HIGHWAY_TEN(6) HIGHWAY_TEN(7) HIGHWAY_TEN(8) HIGHWAY_TEN(9) HIGHWAY_TEN(10) HIGHWAY_TEN(11)
#define HIGHWAY_WGMMA_OF(type, shape, operands, adds, ...)                      \
  asm volatile("{.reg .pred adds; setp.ne.b32 adds, " adds ", 0;"               \
               " wgmma.mma_async.sync.aligned." shape ".s32." type ".s8 "       \
               operands ", adds;}" : __VA_ARGS__)
#define HIGHWAY_WGMMA(...)                 \
  if constexpr (kSigned) {                 \
    HIGHWAY_WGMMA_OF("s8", __VA_ARGS__);   \
  } else {                                 \
    HIGHWAY_WGMMA_OF("u8", __VA_ARGS__);   \
  }

// sums (64 x kColumns) = input (64 x 32) weights (32 x kColumns), plus the old sums if `adds`.
template <bool kSigned, int kColumns, typename Input, typename Weights>
__device__ void multiply_async(int* sums, Input input, Weights weights, int adds) {
  const uint64_t a = input.descriptor(), b = weights.descriptor();
  if constexpr (kColumns == 64) {
    HIGHWAY_WGMMA("m64n64k32", "{" HIGHWAY_FIRST_30 "%30,%31}, %32, %33", "%34",
                  HIGHWAY_SUMS_32(0) : "l"(a), "l"(b), "r"(adds))
  } else if constexpr (kColumns == 128) {
    HIGHWAY_WGMMA("m64n128k32", "{" HIGHWAY_FIRST_60 "%60,%61,%62,%63}, %64, %65", "%66",
                  HIGHWAY_SUMS_64(0) : "l"(a), "l"(b), "r"(adds))
  } else {
    HIGHWAY_WGMMA("m64n256k32",
                  "{" HIGHWAY_FIRST_120 "%120,%121,%122,%123,%124,%125,%126,%127}, %128, %129",
                  "%130", HIGHWAY_SUMS_64(0), HIGHWAY_SUMS_64(64) : "l"(a), "l"(b), "r"(adds))
  }
}

// clang-format on

#undef HIGHWAY_WGMMA
#undef HIGHWAY_WGMMA_OF
#undef HIGHWAY_FIRST_120
#undef HIGHWAY_FIRST_60
#undef HIGHWAY_FIRST_30
#undef HIGHWAY_TEN
#undef HIGHWAY_SUMS_64
#undef HIGHWAY_SUMS_32
#undef HIGHWAY_SUMS_16
#undef HIGHWAY_SUMS_4

}  // namespace highway_ext::ptx
