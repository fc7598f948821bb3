// Helpers that compile for the host and for the device.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define HIGHWAY_INLINE __host__ __device__ __forceinline__
#define HIGHWAY_OUT_OF_LINE __host__ __device__ __noinline__
#else
#define HIGHWAY_INLINE inline __attribute__((always_inline))
#define HIGHWAY_OUT_OF_LINE __attribute__((noinline))
#endif

// On the device, an array stays in registers only if its loops are unrolled.
#ifdef __CUDA_ARCH__
#define HIGHWAY_UNROLL _Pragma("unroll")
#define HIGHWAY_NO_UNROLL _Pragma("unroll 1")
#else
#define HIGHWAY_UNROLL
#define HIGHWAY_NO_UNROLL
#endif

namespace highway_ext {

inline constexpr int kWarpSize = 32;
inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpSize;

// The floating-point type behind an untyped pointer.
enum class Dtype : uint8_t { kFloat16, kBFloat16, kFloat32, kFloat64 };

HIGHWAY_INLINE constexpr int size_of(Dtype dtype) {
  return dtype == Dtype::kFloat64 ? 8 : dtype == Dtype::kFloat32 ? 4 : 2;
}

template <typename To, typename From>
HIGHWAY_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

template <typename Int>
HIGHWAY_INLINE constexpr Int ceil_div(Int value, int divisor) {
  return value / divisor + (value % divisor != 0 ? 1 : 0);
}

template <typename Int>
HIGHWAY_INLINE constexpr Int round_up(Int value, int multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace highway_ext
