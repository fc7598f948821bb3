// Wrappers for Hopper's asynchronous matrix multiply, wgmma. All four warps of a warpgroup must
// call them together.
#pragma once

#include "common/cuda/ptx.cuh"

namespace highway_ext::ptx {

// A swizzled matrix in shared memory, with rows of kPitch bytes. The swizzle follows the address,
// so a matrix may start on any row of a larger one, and on any 32 bytes of that row.
template <int kPitch>
struct SwizzledMatrix {
  uint32_t start;  // in units of 16 bytes

  __device__ SwizzledMatrix operator+(int bytes) const {
    return {start + static_cast<uint32_t>(bytes) / 16};
  }

  __device__ uint64_t descriptor() const {
    constexpr uint64_t kSwizzle = kPitch == 128 ? 1 : kPitch == 64 ? 2 : 3;
    constexpr uint64_t kEightRows = 8 * kPitch / 16;
    return kSwizzle << 62 | kEightRows << 32 | start;
  }
};

// A matrix in shared memory that is not swizzled. It is made of what PTX calls core matrices, each
// of which is 8 rows of 16 bytes in one contiguous piece of memory.
struct UnswizzledMatrix {
  uint32_t start;  // in units of 16 bytes; its upper half is the leading byte offset
  uint32_t down;   // the stride byte offset: from one core matrix to the one below it

  __device__ uint64_t descriptor() const { return uint64_t{down} << 32 | start; }
};

// This must come before the first wgmma that uses registers which other instructions have touched.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_commit_group() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the latest kPending groups.
template <int kPending>
__device__ void wgmma_wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler does not know that wgmma is asynchronous. This emits no instruction, but keeps the
// compiler from moving a use of the accumulators across a wait.
template <typename Sum, int kCount>
__device__ void fence_accumulators(Sum (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if constexpr (std::is_same_v<Sum, float>) {
      asm volatile("" : "+f"(sums[i])::"memory");
    } else {
      asm volatile("" : "+r"(sums[i])::"memory");
    }
  }
}

// clang-format off
// The names of an asm statement's first operands.
#define HIGHWAY_TEN(t) \
  "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define HIGHWAY_FIRST_30 HIGHWAY_TEN() HIGHWAY_TEN(1) HIGHWAY_TEN(2)
#define HIGHWAY_FIRST_60 HIGHWAY_FIRST_30 HIGHWAY_TEN(3) HIGHWAY_TEN(4) HIGHWAY_TEN(5)

#define HIGHWAY_FLOATS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define HIGHWAY_FLOATS_8(i) HIGHWAY_FLOATS_4(i), HIGHWAY_FLOATS_4(i + 4)
#define HIGHWAY_FLOATS_16(i) HIGHWAY_FLOATS_8(i), HIGHWAY_FLOATS_8(i + 8)
#define HIGHWAY_FLOATS_32 HIGHWAY_FLOATS_16(0), HIGHWAY_FLOATS_16(16)
#define HIGHWAY_FLOATS_64 HIGHWAY_FLOATS_32, HIGHWAY_FLOATS_16(32), HIGHWAY_FLOATS_16(48)
#define HIGHWAY_PRODUCT_OF(shape, operands, adds, options, ...)                        \
  asm volatile("{.reg .pred adds; setp.ne.b32 adds, " adds ", 0;"                      \
               " wgmma.mma_async.sync.aligned." shape " " operands ", adds, " options  \
               ";}" : __VA_ARGS__ : "l"(a.descriptor()), "l"(b.descriptor()), "r"(adds_to_sums))
#define HIGHWAY_PRODUCT(shape, operands, adds, ...)                                              \
  if constexpr (std::is_same_v<T, __half>) {                                                     \
    HIGHWAY_PRODUCT_OF(shape "k16.f32.f16.f16", operands, adds, "1, 1, 0, 0", __VA_ARGS__);      \
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {                                       \
    HIGHWAY_PRODUCT_OF(shape "k16.f32.bf16.bf16", operands, adds, "1, 1, 0, 0", __VA_ARGS__);    \
  } else {                                                                                       \
    HIGHWAY_PRODUCT_OF(shape "k8.f32.tf32.tf32", operands, adds, "1, 1", __VA_ARGS__);           \
  }

// Computes sums (64 x 2 kSums) = a (64 x k) b (k x 2 kSums), where k values of T are 32 bytes, and
// adds the old sums if `adds_to_sums`. A float is multiplied as TF32.
template <typename T, int kSums, typename Matrix>
__device__ void wgmma_float(float (&sums)[kSums], Matrix a, Matrix b, int adds_to_sums) {
  if constexpr (kSums == 16) {
    HIGHWAY_PRODUCT("m64n32", "{" HIGHWAY_TEN() "%10,%11,%12,%13,%14,%15}, %16, %17", "%18",
                    HIGHWAY_FLOATS_16(0))
  } else if constexpr (kSums == 24) {
    HIGHWAY_PRODUCT("m64n48", "{" HIGHWAY_TEN() HIGHWAY_TEN(1) "%20,%21,%22,%23}, %24, %25", "%26",
                    HIGHWAY_FLOATS_8(0), HIGHWAY_FLOATS_8(8), HIGHWAY_FLOATS_8(16))
  } else if constexpr (kSums == 32) {
    HIGHWAY_PRODUCT("m64n64", "{" HIGHWAY_FIRST_30 "%30,%31}, %32, %33", "%34", HIGHWAY_FLOATS_32)
  } else if constexpr (kSums == 40) {
    HIGHWAY_PRODUCT("m64n80",
                    "{" HIGHWAY_FIRST_30 "%30,%31,%32,%33,%34,%35,%36,%37,%38,%39}, %40, %41",
                    "%42", HIGHWAY_FLOATS_32, HIGHWAY_FLOATS_8(32))
  } else if constexpr (kSums == 48) {
    HIGHWAY_PRODUCT("m64n96",
                    "{" HIGHWAY_FIRST_30 HIGHWAY_TEN(3) "%40,%41,%42,%43,%44,%45,%46,%47}, %48, %49",
                    "%50", HIGHWAY_FLOATS_32, HIGHWAY_FLOATS_16(32))
  } else if constexpr (kSums == 64) {
    HIGHWAY_PRODUCT("m64n128", "{" HIGHWAY_FIRST_60 "%60,%61,%62,%63}, %64, %65", "%66",
                    HIGHWAY_FLOATS_64)
  } else {
    static_assert(kSums == 80);
    HIGHWAY_PRODUCT("m64n160",
                    "{" HIGHWAY_FIRST_60 HIGHWAY_TEN(6) "%70,%71,%72,%73,%74,%75,%76,%77,%78,%79},"
                    " %80, %81", "%82", HIGHWAY_FLOATS_64, HIGHWAY_FLOATS_16(64))
  }
}

// The same for float16, with `a` in registers, which each warp lays out as for mma.sync.
template <typename Matrix>
__device__ void wgmma_half(float (&sums)[64], const uint4& a, Matrix b, int adds_to_sums) {
  asm volatile("{.reg .pred adds; setp.ne.b32 adds, %69, 0;"
               " wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16"
               " {" HIGHWAY_FIRST_60 "%60,%61,%62,%63}, {%64,%65,%66,%67}, %68, adds, 1, 1, 0;}"
               : HIGHWAY_FLOATS_64
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b.descriptor()), "r"(adds_to_sums));
}
// clang-format on

#undef HIGHWAY_PRODUCT
#undef HIGHWAY_PRODUCT_OF
#undef HIGHWAY_FLOATS_64
#undef HIGHWAY_FLOATS_32
#undef HIGHWAY_FLOATS_16
#undef HIGHWAY_FLOATS_8
#undef HIGHWAY_FLOATS_4

}  // namespace highway_ext::ptx
