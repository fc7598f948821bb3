// A warp's product of two fragments of input with one panel of weights, 32 bytes deep, by mma.sync
// or by dp4a. Both take and give the same registers, so the kernels around them are the same.
#pragma once

#include "int8/cuda/fragments.cuh"

namespace highway_ext::int8::cuda {

inline constexpr int kWarpBands = 2;
inline constexpr int kProductDepth = 32;

using WarpSums = int[kWarpBands * kFragmentSums];
// In each: the lane's word of the first piece for both its pixels, and then of the second piece.
using WarpInput = uint4[kWarpBands];

// From Ampere on, it is asynchronous.
template <Tier kTier>
__device__ void copy_piece(void* shared, const void* global) {
  if constexpr (HIGHWAY_HAS_AMPERE && kTier != Tier::kBasic) {
    ptx::copy_async(static_cast<uint4*>(shared), static_cast<const uint4*>(global));
  } else {
    *static_cast<uint4*>(shared) = *static_cast<const uint4*>(global);
  }
}

// `piece_at(pixel, piece)` is where each of the fragment's 16 pixels has its two pieces.
template <Tier kTier, typename PieceAt>
__device__ uint4 load_fragment(PieceAt piece_at) {
  if constexpr (HIGHWAY_HAS_AMPERE && kTier == Tier::kAmpere) {
    return ptx::load_matrices(piece_at(threadIdx.x % 16, threadIdx.x / 16 % 2));
  } else {
    const auto word = [&](int half, int piece) {
      return reinterpret_cast<const uint32_t*>(
          piece_at(lane_pixel() + 8 * half, piece))[place_in_quad()];
    };
    return {word(0, 0), word(1, 0), word(0, 1), word(1, 1)};
  }
}

// `panel` is swizzled, with rows of kPitch bytes, of which those from `byte` on are used.
template <Tier kTier, bool kSigned, int kPitch>
__device__ void multiply_in_warp(WarpSums& sums, const WarpInput& input, const std::byte* panel,
                                 int byte) {
  const auto piece_at = [&](int row, int piece) {
    return panel + swizzle<unsigned>(row * kPitch + byte + piece * kPiece, kPitch);
  };
  if constexpr (kTier == Tier::kAmpere) {
#if HIGHWAY_HAS_AMPERE
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int row = 0; row < kPanel; row += 16) {
      const uint4 weights =
          ptx::load_matrices(piece_at(row + lane / 16 * 8 + lane % 8, lane / 8 % 2));
#pragma unroll
      for (int band = 0; band < kWarpBands; ++band) {
        int* target = sums + band * kFragmentSums + row / 2;
        ptx::mma_bytes<kSigned>(target, input[band], {weights.x, weights.y});
        ptx::mma_bytes<kSigned>(target + 4, input[band], {weights.z, weights.w});
      }
    }
#endif
  } else {
#pragma unroll 1
    for (int piece = 0; piece < 2; ++piece) {
      Piece pixels[2 * kWarpBands];
#pragma unroll
      for (int line = 0; line < 2 * kWarpBands; ++line) {
        const uint4& words = input[line / 2];
        const uint32_t own =
            piece == 0 ? (line % 2 ? words.y : words.x) : (line % 2 ? words.w : words.z);
#pragma unroll
        for (int word = 0; word < 4; ++word) pixels[line][word] = __shfl_sync(~0u, own, word, 4);
      }
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i) {
        const Piece weights = *reinterpret_cast<const Piece*>(piece_at(term_index(i), piece));
#pragma unroll
        for (int line = 0; line < 2 * kWarpBands; ++line) {
          int& sum = sums[line / 2 * kFragmentSums + sum_index(line % 2, i)];
#pragma unroll
          for (int word = 0; word < 4; ++word) {
            sum = ptx::dot4<kSigned>(pixels[line][word], weights[word], sum);
          }
        }
      }
    }
  }
}

}  // namespace highway_ext::int8::cuda
