// What the gathered and the split kernels share: where a block's tile lies, where each 16 bytes of
// its sums' operands come from, and the way out for its results.
#pragma once

#include "int8/cuda/tiles.h"
#include "int8/cuda/warp_product.cuh"

namespace highway_ext::int8::cuda::gathering {

struct Params {
  Problem problem;
  Divisor across, merged_tiles, filter_width, passes;
  int pixels;  // of the output
  int depth;   // the bytes in a sum
  int tiles, stages;
  int chunk_bits;
  // The input's strides, in vectors. slabs.cpp sees to it that 32 bits can count those.
  uint32_t image_vectors, row_vectors, column_vectors;

  Params(const Problem& problem, const Tiling& tiling)
      : problem(problem),
        across(tiling.across),
        merged_tiles(tiling.merged_tiles),
        filter_width(problem.filter.size.x),
        passes(problem.layout.passes),
        pixels(problem.output.batch * problem.output.height * problem.output.width),
        depth(static_cast<int>(problem.layout.steps * problem.layout.chunk)),
        tiles(static_cast<int>(tiling.tiles)),
        stages(tiling.stages),
        chunk_bits(__builtin_ctz(problem.layout.chunk)),
        image_vectors(problem.input.batch_stride / kVectorBytes),
        row_vectors(problem.input.row_stride / kVectorBytes),
        column_vectors(problem.input.column_stride / kVectorBytes) {}

  bool is_packed() const { return problem.packed && !problem.window_sums; }
};

// The start of a block's or a warp's outputs.
struct Corner {
  int merged_group, pixel, row;

  __device__ static Corner of_tile(const Params& params, int tile, int pixels, int columns) {
    const auto [down, across] = params.across.divide(tile);
    const auto [merged_group, place] = params.merged_tiles.divide(across);
    return {merged_group, down * pixels, place * columns};
  }
};

// One row of a merged group's weights, and that group's first input channel.
struct WeightRow {
  const std::byte* group;
  uint32_t offset;  // within each step, swizzled
  uint32_t channel;

  WeightRow() = default;
  __device__ WeightRow(const Problem& problem, int merged_group, unsigned row)
      : group(problem.prepared + problem.layout.step_at(merged_group, 0)),
        offset(swizzle(row * problem.layout.chunk, problem.layout.chunk)),
        channel(merged_group * problem.layout.merged_inputs) {}
};

// The 16 bytes at some depth of every sum.
class Slice {
 public:
  bool exists;        // whether the sums are that deep
  bool has_channels;  // whether the input has channels there, too
  Pair tap;           // in pixels from the window's first
  uint32_t vector;    // from the window's first

  __device__ Slice(const Params& params, const WeightRow& row, unsigned depth)
      : chunk_(params.problem.layout.chunk) {
    const Problem& problem = params.problem;
    const unsigned byte = depth & (chunk_ - 1);
    const auto [run, tap_x] = params.filter_width.divide(depth >> params.chunk_bits);
    const auto [tap_y, pass] = params.passes.divide(run);
    const unsigned channel = row.channel + problem.layout.chunk_of(pass) * chunk_ + byte;
    exists = depth < params.depth;
    has_channels = exists & (channel < problem.input.channels);
    tap = {tap_y * problem.filter.dilation.y, tap_x * problem.filter.dilation.x};
    vector = tap.y * params.row_vectors + tap.x * params.column_vectors + channel / kVectorBytes;
    weights_ = ptx::mad_wide(row.group + (row.offset ^ byte), depth - byte, problem.layout.rows);
  }

  // Returns the weights of a row that lies some multiple of eight rows further on.
  __device__ const std::byte* weights(int rows) const {
    return rows == 0 ? weights_ : ptx::mad_wide(weights_, rows, chunk_);
  }

 private:
  uint32_t chunk_;
  const std::byte* weights_;
};

// The input under one output pixel. A pixel past the output's end repeats the last one.
class Window {
 public:
  Window() = default;
  __device__ Window(const Params& params, int number) {
    const Problem& problem = params.problem;
    const Pixel pixel = Pixel::numbered(min(number, params.pixels - 1), problem);
    y_ = pixel.y * problem.filter.stride.y - problem.padding.y;
    x_ = pixel.x * problem.filter.stride.x - problem.padding.x;
    vector_ =
        pixel.image * params.image_vectors + y_ * params.row_vectors + x_ * params.column_vectors;
  }

  __device__ bool has(const Problem& problem, const Slice& slice) const {
    return slice.has_channels & (y_ + slice.tap.y < problem.input.height) &
           (x_ + slice.tap.x < problem.input.width);
  }
  __device__ const std::byte* at(const Problem& problem, const Slice& slice) const {
    return ptx::mad_wide(problem.input.data, vector_ + slice.vector, kVectorBytes);
  }

 private:
  // These wrap where the window starts in the padding.
  uint32_t vector_, y_, x_;
};

// Brings near what a warp's epilogue will load, while the products run.
template <int kFragments>
__device__ void prefetch_for_epilogue(const Params& params, Corner corner) {
  const Problem& problem = params.problem;
  const Layout& layout = problem.layout;
  const unsigned lane = threadIdx.x % kWarpSize;
  if (corner.row >= layout.rows) return;
  constexpr int kSectorEntries = 8, kSectors = kPanel / kSectorEntries;
  if (lane / kSectors < layout.tables) {
    ptx::prefetch_l1(problem.tables() +
                     ((lane / kSectors * layout.merged_groups + corner.merged_group) * layout.rows +
                      corner.row + lane % kSectors * kSectorEntries));
  }
  const int channel =
      corner.merged_group * layout.merged_outputs + corner.row + lane % 2 * (kPanel / 2);
  if (!problem.residual.data || !problem.even || channel >= problem.output.channels) return;
#pragma unroll
  for (int fragment = 0; fragment < kFragments; ++fragment) {
    const int pixel = corner.pixel + fragment * kFragmentPixels + lane / 2;
    ptx::prefetch_l2(place_of(problem, min(pixel, params.pixels - 1), channel, 0).residual);
  }
}

template <int kLines>
__device__ void find_lane_pixels(const Params& params, Corner corner, int (&pixels)[kLines]) {
#pragma unroll
  for (int line = 0; line < kLines; ++line) {
    const int pixel = corner.pixel + 8 * line + lane_pixel();
    pixels[line] = pixel < params.pixels ? pixel : kNoPixel;
  }
}

template <int kFragments>
using LaneResidual = Vector<Vector128, 2 * kFragments>;

// Loads any residual of a packed layer, ahead of the epilogue.
template <int kFragments>
__device__ __forceinline__ LaneResidual<kFragments> residual_of_tile(const Params& params,
                                                                     Corner corner) {
  if (!params.problem.residual.data || corner.row >= params.problem.layout.rows) return {};
  int pixels[2 * kFragments];
  find_lane_pixels(params, corner, pixels);
  return load_residual(params.problem, pixels, {params.problem, corner.merged_group, corner.row});
}

template <bool kPacked, int kFragments>
__device__ __forceinline__ void store_tile(const Params& params, const Constants& constants,
                                           const int (&sums)[kFragments * kFragmentSums],
                                           Corner corner,
                                           const LaneResidual<kFragments>* loaded = nullptr) {
  if (corner.row >= params.problem.layout.rows) return;
  int pixels[2 * kFragments];
  find_lane_pixels(params, corner, pixels);
  store_fragments<kPacked, kFragments>(params.problem, constants, sums, pixels,
                                       {params.problem, corner.merged_group, corner.row}, loaded);
}

// Calls `function` with `index` as a constant. Hopper's tiles come last, and are left out.
template <int kIndex = 0, typename Function>
void with_tile(int index, Function function) {
  if constexpr (kTiles[kIndex].generation < Generation::kHopper) {
    index == kIndex ? function(std::integral_constant<int, kIndex>{})
                    : with_tile<kIndex + 1>(index, function);
  }
}

}  // namespace highway_ext::int8::cuda::gathering
