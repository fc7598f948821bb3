// Dense convolution of a layer that has too few outputs to fill the card with larger tiles.
//
// A block owns a few fragments of one panel, and its warps split the depth of their sums. So they
// share no operand, and each loads its own straight into registers: a lane takes 16 bytes of a row
// where a tensor core expects four. That reorders the terms of a sum, alike for input and weights.
// At the end the warps leave their sums in shared memory, and after the only barrier one warp adds
// up and stores each fragment.
#include "common/cuda/launch.cuh"
#include "int8/cuda/gathering.cuh"
#include "int8/cuda/launchers.h"

namespace highway_ext::int8::cuda {
namespace {

using namespace gathering;

constexpr int kMaxThreads = 8 * kWarpSize;
constexpr int kQuadBytes = 4 * kVectorBytes;

// A lane's 16 bytes of each of its pixels and rows.
template <int kFragments>
class LaneSlices {
 public:
  __device__ void load(const Params& params, const Window (&windows)[2 * kFragments],
                       const WeightRow& row, unsigned depth) {
    const Problem& problem = params.problem;
    const Slice slice(params, row, depth);
#pragma unroll
    for (int line = 0; line < 2 * kFragments; ++line) {
      inside_[line] = windows[line].has(problem, slice);
      ptx::ld_global_if(inside_[line], input_[line], windows[line].at(problem, slice));
    }
#pragma unroll
    for (int group = 0; group < kRowGroups; ++group) {
      ptx::ld_global_if(slice.exists, weights_[group], slice.weights(8 * group));
    }
    exists_ = slice.exists;
  }

  // Returns either half. Past the end of the sums the input is zero, whatever the weights are.
  __device__ Operands<kFragments> operands(int half, uint32_t padding) const {
    const auto words = [&](const uint4& vector) {
      return half == 0 ? uint2{vector.x, vector.y} : uint2{vector.z, vector.w};
    };
    const uint32_t filler = exists_ ? padding : 0;
    const auto pixel = [&](int line) {
      return inside_[line] ? words(input_[line]) : uint2{filler, filler};
    };
    Operands<kFragments> operands;
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      const uint2 upper = pixel(2 * fragment), lower = pixel(2 * fragment + 1);
      operands.input[fragment] = {upper.x, lower.x, upper.y, lower.y};
    }
#pragma unroll
    for (int group = 0; group < kRowGroups; ++group)
      operands.weights[group] = words(weights_[group]);
    return operands;
  }

 private:
  uint4 input_[2 * kFragments]{}, weights_[kRowGroups]{};
  bool inside_[2 * kFragments], exists_;
};

template <Generation kGeneration, bool kSigned, int kFragments, int kDepth>
__device__ __forceinline__ void multiply(const Params& params, Corner corner, int* sums) {
  const uint32_t padding = params.problem.header().padding;
  Window windows[2 * kFragments];
#pragma unroll
  for (int line = 0; line < 2 * kFragments; ++line) {
    windows[line] = Window(params, corner.pixel + 8 * line + lane_pixel());
  }
  const WeightRow row(params.problem, corner.merged_group, corner.row + lane_pixel());
  LaneSlices<kFragments> slices[kDepth / kQuadBytes];
#pragma unroll 1
  for (unsigned depth = threadIdx.x / kWarpSize * kDepth; depth < params.depth;
       depth += blockDim.x / kWarpSize * kDepth) {
#pragma unroll
    for (int i = 0; i < kDepth / kQuadBytes; ++i) {
      slices[i].load(params, windows, row, depth + i * kQuadBytes + place_in_quad() * kVectorBytes);
    }
#pragma unroll
    for (int i = 0; i < kDepth / kProductDepth; ++i) {
      multiply_operands<kGeneration, kSigned>(sums, slices[i / 2].operands(i % 2, padding));
    }
  }
}

template <Generation kGeneration, int kFragments, int kDepth, bool kPacked>
__global__ void __launch_bounds__(kMaxThreads, kFragments* kDepth == 64 ? 2 : 1)
    split_kernel(const HIGHWAY_GRID_CONSTANT Params params) {
  if constexpr (kGeneration <= kCompiled) {
    constexpr int kWords = kFragmentSums / 4;
    // [warp][fragment][word][lane]
    extern __shared__ Vector<int, 4> partial_sums[];
    const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
    const auto partial = [&](int split, int word) -> Vector<int, 4>& {
      return partial_sums[(split * kFragments * kWords + word) * kWarpSize + lane];
    };
    const Corner block = Corner::of_tile(params, blockIdx.x, kFragments * kFragmentPixels, kPanel);
    const Corner corner{block.merged_group, block.pixel + warp * kFragmentPixels, block.row};
    const Constants constants = params.problem.constants();
    if (warp < kFragments) prefetch_for_epilogue<1>(params, corner);

    int sums[kFragments * kFragmentSums]{};
    dispatch_flag(params.problem.has_signed_input(), [&](auto is_signed) {
      multiply<kGeneration, decltype(is_signed)::value, kFragments, kDepth>(params, block, sums);
    });
#pragma unroll
    for (int word = 0; word < kFragments * kWords; ++word) {
      partial(warp, word) = {sums[4 * word], sums[4 * word + 1], sums[4 * word + 2],
                             sums[4 * word + 3]};
    }
    __syncthreads();
    if (warp >= kFragments) return;

    int totals[kFragmentSums]{};
#pragma unroll 2
    for (int split = 0; split < blockDim.x / kWarpSize; ++split) {
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        const Vector<int, 4> part = partial(split, warp * kWords + word);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          totals[4 * word + i] = wrapping_sum(totals[4 * word + i], part[i]);
      }
    }
    store_tile<kPacked, 1>(params, constants, totals, corner);
  }
}

}  // namespace

void convolve_split(const ConvolveArgs& args, const Layout& layout, int tile,
                    const int32_t* window_sums, const Context& context) {
  const Tiling tiling(kTiles[tile], args, layout, context.device);
  const Params params(Problem(args, layout, kLaneChannels, window_sums), tiling);
  with_tile(tile, [&](auto index) {
    constexpr Tile kTile = kTiles[decltype(index)::value];
    if constexpr (kTile.splits > 0) {
      static_assert(kTile.splits >= kTile.fragments && kTile.threads() <= kMaxThreads);
      auto kernel =
          params.is_packed()
              ? split_kernel<kTile.generation, kTile.fragments, kTile.depth, true>
              : split_kernel<kTile.generation, kTile.fragments, kTile.depth, !kTile.has(kGeneral)>;
      Launch(params.tiles, kTile.threads(), context.stream)
          .with_shared(tiling.shared_bytes)
          .run(kernel, params);
    }
  });
}

}  // namespace highway_ext::int8::cuda
