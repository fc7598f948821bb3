// A warp's product of some fragments of input with one panel of weights, 32 bytes deep. Every
// generation's instructions take and give the same registers, so the kernels around them are alike.
#pragma once

#include "int8/cuda/generation.h"
#include "int8/cuda/stores.cuh"

namespace highway_ext::int8::cuda {

// The newest generation that the architecture being compiled has.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 750
inline constexpr auto kCompiled =
    static_cast<Generation>(1 + HIGHWAY_HAS_AMPERE + HIGHWAY_HAS_HOPPER);
#else
inline constexpr auto kCompiled = Generation::kPascal;
#endif

inline constexpr int kProductDepth = 32;
inline constexpr int kRowGroups = kPanel / 8;  // A tensor core takes eight rows of weights.

// A lane's share of the operands of the tensor cores.
template <int kFragments>
struct Operands {
  // Each holds the lane's word of the first 16 bytes for both its pixels, and then of the
  // second 16.
  uint4 input[kFragments];
  uint2 weights[kRowGroups];
};

// `vector_at(pixel, vector)` returns the address of either 16-byte vector of a fragment's pixel.
template <Generation kGeneration, typename VectorAt>
__device__ uint4 load_fragment(VectorAt vector_at) {
  if constexpr (kGeneration != Generation::kPascal) {
    return ptx::ldmatrix_x4(vector_at(threadIdx.x % 16, threadIdx.x / 16 % 2));
  } else {
    const auto word = [&](int half, int vector) {
      return reinterpret_cast<const uint32_t*>(
          vector_at(lane_pixel() + 8 * half, vector))[place_in_quad()];
    };
    return {word(0, 0), word(1, 0), word(0, 1), word(1, 1)};
  }
}

// Swizzled rows of kPitch bytes in shared memory, from where one lane starts to read them.
template <Generation kGeneration, int kPitch>
struct LaneRows {
  uint32_t address;

  // `first` is the first row's address, on a boundary of 128 bytes.
  __device__ static LaneRows of_input(uint32_t first) {
    const unsigned lane = threadIdx.x % kWarpSize;
    return kGeneration == Generation::kPascal ? from(first, lane_pixel(), 4 * place_in_quad())
                                              : from(first, lane % 16, lane / 16 * kVectorBytes);
  }
  __device__ static LaneRows of_weights(uint32_t first) {
    const unsigned lane = threadIdx.x % kWarpSize;
    return kGeneration == Generation::kPascal
               ? from(first, row_of(0), 0)
               : from(first, lane / 16 * 8 + lane % 8, lane / 8 % 2 * kVectorBytes);
  }

  // The row that lies `rows` further on must be swizzled alike, as every eighth is.
  template <typename T>
  __device__ const T* at(int rows, int byte) const {
    return ptx::cvta_from_shared<const T>((address ^ byte) + rows * kPitch);
  }

  __device__ uint4 fragment(int number, int byte) const {
    const int first = number * kFragmentPixels;
    if constexpr (kGeneration != Generation::kPascal)
      return ptx::ldmatrix_x4(at<uint4>(first, byte));
    const auto word = [&](int half, int vector) {
      return *at<uint32_t>(first + 8 * half, byte + vector * kVectorBytes);
    };
    return {word(0, 0), word(1, 0), word(0, 1), word(1, 1)};
  }

  __device__ void load_panel(uint2 (&weights)[kRowGroups], int byte) const {
#pragma unroll
    for (int group = 0; group < kRowGroups; group += 2) {
      const uint4 words = ptx::ldmatrix_x4(at<uint4>(8 * group, byte));
      weights[group] = {words.x, words.y}, weights[group + 1] = {words.z, words.w};
    }
  }

 private:
  __device__ static LaneRows from(uint32_t first, unsigned row, unsigned byte) {
    return {first + swizzle(row * kPitch + byte, kPitch)};
  }
};

template <Generation kGeneration, bool kSigned, int kFragments>
__device__ void multiply_operands(int* sums, const Operands<kFragments>& operands) {
  constexpr int kTurns = kGeneration == Generation::kTuring ? 2 : 1;
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
#pragma unroll
    for (int i = 0; i < kRowGroups * kFragments; ++i) {
      const uint4& input = operands.input[i % kFragments];
      const uint2& weights = operands.weights[i / kFragments];
      int* const target = sums + i % kFragments * kFragmentSums + i / kFragments * 4;
      if constexpr (kGeneration == Generation::kTuring) {
        const uint32_t word = turn == 0 ? weights.x : weights.y;
        ptx::mma_sync_int8<kSigned>(target, turn == 0 ? input.x : input.z, word);
        ptx::mma_sync_int8<kSigned>(target + 2, turn == 0 ? input.y : input.w, word);
      } else {
        ptx::mma_sync_int8<kSigned>(target, input, weights);
      }
    }
  }
}

// Each lane gathers its pixels' words from its quad, and reads its channels' weights whole.
template <bool kSigned, int kFragments, int kPitch>
__device__ void multiply_by_dp4a(int* sums, const uint4 (&input)[kFragments],
                                 LaneRows<Generation::kPascal, kPitch> panel, int byte) {
  static_assert(kPitch <= 64, "a lane's pair of rows must be swizzled alike");
#pragma unroll 1
  for (int vector = 0; vector < 2; ++vector) {
    Vector128 pixels[2 * kFragments];
#pragma unroll
    for (int line = 0; line < 2 * kFragments; ++line) {
      const uint4& words = input[line / 2];
      const uint32_t own =
          vector == 0 ? (line % 2 ? words.y : words.x) : (line % 2 ? words.w : words.z);
#pragma unroll
      for (int word = 0; word < 4; ++word) pixels[line][word] = __shfl_sync(~0u, own, word, 4);
    }
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) {
      const Vector128 weights =
          *panel.template at<Vector128>(i / 2 * 8 + i % 2, byte + vector * kVectorBytes);
#pragma unroll
      for (int line = 0; line < 2 * kFragments; ++line) {
        int& sum = sums[line / 2 * kFragmentSums + sum_index(line % 2, i)];
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          sum = ptx::dp4a<kSigned>(pixels[line][word], weights[word], sum);
        }
      }
    }
  }
}

// Multiplies the input in `operands` by a panel's weights from `byte` on.
template <Generation kGeneration, bool kSigned, int kFragments, int kPitch>
__device__ void multiply_in_warp(int* sums, Operands<kFragments>& operands,
                                 LaneRows<kGeneration, kPitch> panel, int byte) {
  if constexpr (kGeneration == Generation::kPascal) {
    multiply_by_dp4a<kSigned>(sums, operands.input, panel, byte);
  } else {
    panel.load_panel(operands.weights, byte);
    multiply_operands<kGeneration, kSigned>(sums, operands);
  }
}

}  // namespace highway_ext::int8::cuda
