// wgmma for 8-bit operands. All four warps of a warpgroup must call it together. Weights are always
// int8, and kSigned describes the input.
#pragma once

#include "common/cuda/wgmma.cuh"

namespace highway_ext::ptx {

// clang-format off
#define HIGHWAY_SUMS_4(i) "+r"(sums[i]), "+r"(sums[i + 1]), "+r"(sums[i + 2]), "+r"(sums[i + 3])
#define HIGHWAY_SUMS_16(i) \
  HIGHWAY_SUMS_4(i), HIGHWAY_SUMS_4(i + 4), HIGHWAY_SUMS_4(i + 8), HIGHWAY_SUMS_4(i + 12)
#define HIGHWAY_SUMS_32(i) HIGHWAY_SUMS_16(i), HIGHWAY_SUMS_16(i + 16)
#define HIGHWAY_SUMS_64(i) HIGHWAY_SUMS_32(i), HIGHWAY_SUMS_32(i + 32)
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
__device__ void wgmma_int8(int* sums, Input input, Weights weights, int adds) {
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
#undef HIGHWAY_SUMS_64
#undef HIGHWAY_SUMS_32
#undef HIGHWAY_SUMS_16
#undef HIGHWAY_SUMS_4

}  // namespace highway_ext::ptx
