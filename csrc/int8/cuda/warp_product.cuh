// A warp's product of two fragments of input with one panel of weights, 32 bytes deep, by mma.sync
// or by dp4a. Both take and give the same registers, so the kernels around them are the same.
#pragma once

#include "int8/cuda/stores.cuh"

namespace highway_ext::int8::cuda {

inline constexpr int kWarpFragments = 2;
inline constexpr int kProductDepth = 32;

using WarpSums = int[kWarpFragments * kFragmentSums];
// Each holds the lane's word of the first 16 bytes for both its pixels, and then of the second 16.
using WarpInput = uint4[kWarpFragments];

// Copies 16 bytes. From Ampere on, the copy is asynchronous.
template <Tier kTier>
__device__ void copy_vector(void* shared, const void* global) {
  if constexpr (HIGHWAY_HAS_AMPERE && kTier != Tier::kBasic) {
    ptx::cp_async(static_cast<uint4*>(shared), static_cast<const uint4*>(global));
  } else {
    *static_cast<uint4*>(shared) = *static_cast<const uint4*>(global);
  }
}

// `vector_at(pixel, vector)` returns the address of either 16-byte vector of a fragment's pixel.
template <Tier kTier, typename VectorAt>
__device__ uint4 load_fragment(VectorAt vector_at) {
  if constexpr (HIGHWAY_HAS_AMPERE && kTier == Tier::kAmpere) {
    return ptx::ldmatrix_x4(vector_at(threadIdx.x % 16, threadIdx.x / 16 % 2));
  } else {
    const auto word = [&](int half, int vector) {
      return reinterpret_cast<const uint32_t*>(
          vector_at(lane_pixel() + 8 * half, vector))[place_in_quad()];
    };
    return {word(0, 0), word(1, 0), word(0, 1), word(1, 1)};
  }
}

// `panel` is swizzled, with rows of kPitch bytes, of which those from `byte` on are used.
template <Tier kTier, bool kSigned, int kPitch>
__device__ void multiply_in_warp(WarpSums& sums, const WarpInput& input, const std::byte* panel,
                                 int byte) {
  const auto vector_at = [&](int row, int vector) {
    return panel + swizzle<unsigned>(row * kPitch + byte + vector * kVectorBytes, kPitch);
  };
  if constexpr (kTier == Tier::kAmpere) {
#if HIGHWAY_HAS_AMPERE
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int row = 0; row < kPanel; row += 16) {
      const uint4 weights =
          ptx::ldmatrix_x4(vector_at(row + lane / 16 * 8 + lane % 8, lane / 8 % 2));
#pragma unroll
      for (int fragment = 0; fragment < kWarpFragments; ++fragment) {
        int* target = sums + fragment * kFragmentSums + row / 2;
        ptx::mma_sync_int8<kSigned>(target, input[fragment], {weights.x, weights.y});
        ptx::mma_sync_int8<kSigned>(target + 4, input[fragment], {weights.z, weights.w});
      }
    }
#endif
  } else {
#pragma unroll 1
    for (int vector = 0; vector < 2; ++vector) {
      Vector128 pixels[2 * kWarpFragments];
#pragma unroll
      for (int line = 0; line < 2 * kWarpFragments; ++line) {
        const uint4& words = input[line / 2];
        const uint32_t own =
            vector == 0 ? (line % 2 ? words.y : words.x) : (line % 2 ? words.w : words.z);
#pragma unroll
        for (int word = 0; word < 4; ++word) pixels[line][word] = __shfl_sync(~0u, own, word, 4);
      }
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i) {
        const Vector128 weights = *reinterpret_cast<const Vector128*>(vector_at(row_of(i), vector));
#pragma unroll
        for (int line = 0; line < 2 * kWarpFragments; ++line) {
          int& sum = sums[line / 2 * kFragmentSums + sum_index(line % 2, i)];
#pragma unroll
          for (int word = 0; word < 4; ++word) {
            sum = ptx::dp4a<kSigned>(pixels[line][word], weights[word], sum);
          }
        }
      }
    }
  }
}

}  // namespace highway_ext::int8::cuda
