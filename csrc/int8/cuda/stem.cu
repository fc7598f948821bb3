// Convolution of up to four input channels, read from any layout.
//
// A pixel is one word, so a tensor core's 32 bytes of depth are eight taps, and no channels are
// padded beyond four. A block keeps one panel of weights in shared memory, and takes tiles of the
// output in turn. For each it loads the patch of input under the tile; a lane then picks its
// fragments out of the patch, at its pixel's place plus its tap's. Barriers fence the patch's loads.
#include "common/cuda/launch.cuh"
#include "common/cuda/tma.cuh"
#include "int8/cuda/kernels.h"
#include "int8/cuda/warp_product.cuh"
#include "int8/cuda/wgmma.cuh"

namespace highway_ext::int8::cuda {
namespace {

constexpr int kThreads = kStemTile.y / kWarpBands * kLanes;
constexpr int kBlocksPerMultiprocessor = 4;
constexpr int kChunk = kStemTaps * kStemChannels;
constexpr int kStepBytes = kPanel * kChunk;
constexpr int kLoadsAtOnce = 12;
static_assert(kStemTile.x == kFragmentPixels && kChunk == kProductDepth);

struct Params {
  Problem problem;
  Divisor panels, tiles_across, tiles_down, filter_width, patch_width;
  int tiles, stack, patch_pixels;
  bool reads_words;
};

struct Shared {
  std::byte* weights;  // [step][row][kChunk]
  int2* taps;          // [step][place in quad]: the two taps' distances into the patch, in bytes
  uint32_t* patch;

  __device__ explicit Shared(int steps) {
    extern __shared__ __align__(256) std::byte stem_memory[];
    weights = stem_memory;
    taps = reinterpret_cast<int2*>(weights + steps * kStepBytes);
    patch = reinterpret_cast<uint32_t*>(taps + steps * 4);
  }
};

__device__ void load_filter(const Params& params, const Shared& shared, int steps, int first_row) {
  const Problem& problem = params.problem;
  const Filter& filter = problem.filter;
#pragma unroll 4
  for (int step = 0; step < steps; ++step) {
    static_assert(kStepBytes == kThreads * kPiece);
    const std::byte* source = problem.prepared + problem.layout.step_at(0, step) + first_row * kChunk;
    reinterpret_cast<uint4*>(shared.weights + step * kStepBytes)[threadIdx.x] =
        reinterpret_cast<const uint4*>(source)[threadIdx.x];
  }
  // The weights past the last tap are zero, so any pixel will do for them.
  const auto distance = [&](int tap) {
    const auto [y, x] = params.filter_width.divide(min(tap, filter.taps() - 1));
    return (y * filter.dilation.y * params.patch_width.value() + x * filter.dilation.x) * kStemChannels;
  };
  for (int i = threadIdx.x; i < steps * 4; i += kThreads) {
    const int tap = i / 4 * kStemTaps + i % 4;
    shared.taps[i] = {distance(tap), distance(tap + 4)};
  }
}

// `corner` is the patch's first pixel. kBytes is how many channels to read singly: 0 for a word.
template <int kBytes>
__device__ void load_patch(const Params& params, Pixel corner, uint32_t padding, uint32_t* patch) {
  const Images& input = params.problem.input;
  const auto* image = reinterpret_cast<const uint8_t*>(input.data) + corner.image * input.batch_stride;
#pragma unroll 1
  for (int first = threadIdx.x; first < params.patch_pixels; first += kLoadsAtOnce * kThreads) {
    uint32_t parts[kLoadsAtOnce][kBytes == 0 ? 1 : kBytes];
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce; ++i) {
      const auto [down, across] = params.patch_width.divide(first + i * kThreads);
      const unsigned y = corner.y + down, x = corner.x + across;
      const bool reads = first + i * kThreads < params.patch_pixels && y < input.height && x < input.width;
      const uint8_t* source = image + y * input.row_stride + x * input.column_stride;
      if constexpr (kBytes == 0) {
        parts[i][0] = reads ? *reinterpret_cast<const uint32_t*>(source) : padding;
      } else {
#pragma unroll
        for (int c = 0; c < kBytes; ++c, source += input.channel_stride) {
          parts[i][c] = reads && (kBytes == 3 || c < input.channels) ? *source : padding;
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce; ++i) {
      uint32_t word = parts[i][0];
#pragma unroll
      for (int c = 1; c < kBytes; ++c) word = __byte_perm(word, parts[i][c], 0x3210 + ((4 - c) << 4 * c));
      if (first + i * kThreads < params.patch_pixels) patch[first + i * kThreads] = word;
    }
  }
}

// A warp's two rows of a tile, from row `row` of the stack on.
template <Tier kTier, bool kSigned>
__device__ __forceinline__ void multiply(const Params& params, const Shared& shared, int steps, int row,
                                         WarpSums& sums) {
  const Pair stride = params.problem.filter.stride;
  const int down = stride.y * params.patch_width.value();
  const uint32_t* first = shared.patch + row * down + lane_pixel() * stride.x;
  const auto gather = [&](int step, WarpInput& input) {
    const int2 taps = shared.taps[step * 4 + place_in_quad()];
#pragma unroll
    for (int band = 0; band < kWarpBands; ++band) {
      const auto word = [&](int half, int tap) {
        const uint32_t* pixel = first + band * down + half * 8 * stride.x;
        return *reinterpret_cast<const uint32_t*>(reinterpret_cast<const std::byte*>(pixel) + tap);
      };
      input[band] = {word(0, taps.x), word(1, taps.x), word(0, taps.y), word(1, taps.y)};
    }
  };
  if constexpr (kTier == Tier::kHopper) {
#if HIGHWAY_HAS_HOPPER
    const auto weights = ptx::SharedMatrix<kChunk>::at(ptx::shared_address(shared.weights));
    // A product reads its registers until it ends, so steps go in batches, each with its own.
    const auto run = [&](int first_step, auto count) {
      WarpInput inputs[count];
#pragma unroll
      for (int i = 0; i < count; ++i) gather(first_step + i, inputs[i]);
      ptx::begin_products();
#pragma unroll
      for (int i = 0; i < count; ++i) {
#pragma unroll
        for (int band = 0; band < kWarpBands; ++band) {
          ptx::multiply_async<kSigned>(sums + band * kFragmentSums, inputs[i][band],
                                       weights + (first_step + i) * kStepBytes, i > 0 || first_step > 0);
        }
      }
      ptx::commit_products();
      ptx::wait_for_products<0>();
    };
    int step = 0;
#pragma unroll 1
    for (; step + 2 <= steps; step += 2) run(step, std::integral_constant<int, 2>{});
    if (step < steps) run(step, std::integral_constant<int, 1>{});
    ptx::pin(sums);
#endif
  } else {
#pragma unroll
    for (int& sum : sums) sum = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      WarpInput input;
      gather(step, input);
      multiply_in_warp<kTier, kSigned, kChunk>(sums, input, shared.weights + step * kStepBytes, 0);
    }
  }
}

template <Tier kTier>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    stem_kernel(const __grid_constant__ Params params) {
  if constexpr (kTier <= static_cast<Tier>(HIGHWAY_HAS_AMPERE + HIGHWAY_HAS_HOPPER)) {
    __shared__ __align__(16) Term terms[kPanel];
    const Problem& problem = params.problem;
    const Images& output = problem.output;
    const int steps = static_cast<int>(problem.layout.steps);
    const Shared shared(steps);
    const auto [first_tile, panel] = params.panels.divide(blockIdx.x);
    const LaneChannels channels(problem, 0, panel * kPanel, terms);
    ptx::follow_previous_kernel();

    const Constants constants = problem.constants();
    if (threadIdx.x < kPanel) terms[threadIdx.x] = problem.terms()[panel * kPanel + threadIdx.x];
    load_filter(params, shared, steps, panel * kPanel);
    if constexpr (kTier == Tier::kHopper) ptx::publish_to_async_units();

    for (int tile = first_tile; tile < params.tiles; tile += params.panels.divide(gridDim.x).quotient) {
      const auto [tile_row, across] = params.tiles_across.divide(tile);
      const auto [image, down] = params.tiles_down.divide(tile_row);
      const int top = down * params.stack * kStemTile.y, left = across * kStemTile.x;
      const Pixel corner{image, top * problem.filter.stride.y - problem.padding.y,
                         left * problem.filter.stride.x - problem.padding.x};
      const uint32_t padding = in_every_byte(constants.input_zero_point);
      if (params.reads_words) {
        load_patch<0>(params, corner, padding, shared.patch);
      } else if (problem.input.channels == 3) {
        load_patch<3>(params, corner, padding, shared.patch);
      } else {
        load_patch<4>(params, corner, padding, shared.patch);
      }
      __syncthreads();

#pragma unroll 1
      for (int level = 0; level < params.stack && top + level * kStemTile.y < output.height; ++level) {
        const int row = level * kStemTile.y + threadIdx.x / kLanes * kWarpBands;
        WarpSums sums;
        dispatch_flag(problem.has_signed_input(), [&](auto is_signed) {
          multiply<kTier, decltype(is_signed)::value>(params, shared, steps, row, sums);
        });
        int pixels[2 * kWarpBands];
#pragma unroll
        for (int line = 0; line < 2 * kWarpBands; ++line) {
          const int y = top + row + line / 2, x = left + lane_pixel() + line % 2 * 8;
          const bool exists = y < output.height && x < output.width;
          pixels[line] = exists ? (image * output.height + y) * output.width + x : kNoPixel;
        }
        store_bands<kWarpBands>(problem, constants, sums, pixels, channels);
      }
      __syncthreads();
    }
  }
}

}  // namespace

void convolve_stem(const ConvolveArgs& args, const Layout& layout, const Context& context) {
  const Images& output = args.output;
  const int panels = layout.rows / kPanel;
  const int blocks = ceil_div(context.device.multiprocessors * kBlocksPerMultiprocessor, panels);
  const int across = ceil_div(output.width, kStemTile.x);
  const auto down = [&](int stack) { return ceil_div(output.height, stack * kStemTile.y); };
  // Stacked tiles share the rows between them, if there are still enough to go round.
  const bool stacks = stem_shared_bytes(args.filter, 2) <= kStemSharedBytes &&
                      output.batch * down(2) * across >= 2 * blocks;
  const int stack = stacks ? 2 : 1;
  const int tiles = output.batch * down(stack) * across;
  const Pair patch = stem_patch(args.filter, stack);
  const Tier tier = context.device.tier;
  Launch(std::min(blocks, tiles) * panels, kThreads, context.stream)
      .with_shared(static_cast<int>(stem_shared_bytes(args.filter, stack)))
      .overlapping()
      .run(tier == Tier::kHopper   ? stem_kernel<Tier::kHopper>
           : tier == Tier::kAmpere ? stem_kernel<Tier::kAmpere>
                                   : stem_kernel<Tier::kBasic>,
           Params{Problem(args, layout, kLaneChannels, kGeneralRun), Divisor(panels), Divisor(across),
                  Divisor(down(stack)), Divisor(args.filter.size.x), Divisor(patch.x), tiles, stack,
                  patch.y * patch.x, lies_in_runs(args.input, kStemChannels)});
}

}  // namespace highway_ext::int8::cuda
