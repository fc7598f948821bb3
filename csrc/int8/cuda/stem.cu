// Convolution of up to four input channels, read from any layout.
//
// A pixel is one word, so a tensor core's 32 bytes of depth are two quads of taps. A block keeps
// one panel of weights in shared memory, and takes tiles of the output in turn. It spreads the
// input under a tile into a patch, in which entry x of a row holds the four pixels under output x's
// first quad. Its other quads are entries further along, so every operand is a run of the patch
// that the tensor cores read as it lies.
//
// With two patches, the next is loaded while this one is used. A barrier says that a patch is in,
// and that the one before it is free.
#include "common/cuda/launch.cuh"
#include "common/cuda/tma.cuh"
#include "int8/cuda/integer_wgmma.cuh"
#include "int8/cuda/launchers.h"
#include "int8/cuda/warp_product.cuh"

namespace highway_ext::int8::cuda {
namespace {

// A warp has two rows of a tile, which are its fragments' halves. A band is eight columns.
constexpr int kThreadBits = 7, kThreads = 1 << kThreadBits;
static_assert(kThreads == kStemTile.y / 2 * kWarpSize);
constexpr int kBandColumns = kStemTile.x / kWarpBands;
constexpr int kBlocksPerMultiprocessor = 4;
constexpr int kStepEntries = kPanel * kProductDepth / kPiece;

struct Params {
  Problem problem;
  Divisor panels, tiles_across, tiles_down;
  int steps, tiles, tile_stride, stack, patches;
  Pair patch;
  bool reads_words;
  // For each step, its first quad's distance into the patch, and above that the second's from it.
  uint32_t quads[kMaxStemSteps];
};

// The first output of a tile.
__device__ Pixel corner_of(const Params& params, int tile) {
  const auto [row, across] = params.tiles_across.divide(tile);
  const auto [image, down] = params.tiles_down.divide(row);
  return {image, down * params.stack * kStemTile.y, across * kStemTile.x};
}

// One thread's share of a column of the patch's words, all inside the input.
struct Column {
  const std::byte* source;
  uint32_t* target;
  int64_t source_step;
  int target_step, count;
};

template <Tier kTier>
__device__ void copy_words(Column column) {
#pragma unroll 4
  for (int i = 0; i < column.count;
       ++i, column.source += column.source_step, column.target += column.target_step) {
    const auto* source = reinterpret_cast<const uint32_t*>(column.source);
    if constexpr (kTier == Tier::kBasic) {
      *column.target = *source;
    } else {
      ptx::copy_async(column.target, source);
    }
  }
}

// `offset(c)` is how far channel c lies from the first. The weights of a missing channel are zero,
// so it may repeat another.
template <typename Offset>
__device__ void gather_bytes(Column column, Offset offset) {
  constexpr int kRowsAtOnce = 10;
#pragma unroll 1
  for (; column.count > 0; column.count -= kRowsAtOnce) {
    uint32_t bytes[kRowsAtOnce][4];
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
#pragma unroll
      for (int c = 0; c < 4; ++c) bytes[i][c] = static_cast<uint32_t>(column.source[offset(c)]);
      if (i + 1 < column.count) column.source += column.source_step;
    }
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i, column.target += column.target_step) {
      if (i < column.count) {
        *column.target = low_bytes(bytes[i][0], bytes[i][1], bytes[i][2], bytes[i][3]);
      }
    }
  }
}

// The patch's words are cut into columns a power of two wide, which the threads share evenly.
template <Tier kTier>
__device__ void load_patch(const Params& params, Pixel corner, uint32_t padding, uint4* patch) {
  const Problem& problem = params.problem;
  const TypedImages& input = problem.input;
  const Filter& filter = problem.filter;
  const int words = 4 * params.patch.x;
  const int top = corner.y * filter.stride.y - problem.padding.y;
#pragma unroll 1
  for (int first = 0, bits; first < words; first += 1 << bits) {
    bits = 31 - __clz(min(words - first, kThreads));
    const int word = first + (threadIdx.x & (1 << bits) - 1), step = kThreads >> bits;
    const int x =
        (corner.x + word / 4) * filter.stride.x - problem.padding.x + word % 4 * filter.dilation.x;
    uint32_t* const target = reinterpret_cast<uint32_t*>(patch) + word;
    int row = threadIdx.x >> bits;
    const auto pad_until = [&](int end) {
#pragma unroll 1
      for (; row < end; row += step) target[row * words] = padding;
    };
    pad_until(static_cast<unsigned>(x) < input.width ? min(-top, params.patch.y) : params.patch.y);
    const int count =
        max(min(input.height - top, params.patch.y) - row + step - 1, 0) >> (kThreadBits - bits);
    const Column column{input.data + input.index(corner.image, 0, top + row, x),
                        target + row * words, step * input.row_stride, step * words, count};
    if (params.reads_words) {
      copy_words<kTier>(column);
    } else if (input.channels == 3 && input.channel_stride == 1) {
      gather_bytes(column, [](int c) { return min(c, 2); });
    } else {
      gather_bytes(column,
                   [&](int c) { return min(c, input.channels - 1) * input.channel_stride; });
    }
    row += count * step;
    pad_until(params.patch.y);
  }
}

// `entries` are the first of the tile's patch.
template <Tier kTier, bool kSigned>
__device__ __forceinline__ void multiply(const Params& params, const uint4* weights,
                                         const uint4* entries, WarpSums& sums) {
  const uint32_t down = params.problem.filter.stride.y * params.patch.x;
  if constexpr (kTier == Tier::kHopper) {
    const uint32_t first = ptx::shared_address(entries) / kPiece;
    ptx::SharedMatrix<kProductDepth> panel{ptx::shared_address(weights) / kPiece};
#pragma unroll
    for (int step = 0; step < kMaxStemSteps; ++step) {
      ptx::begin_products();
#pragma unroll
      for (int band = 0; band < kWarpBands; ++band) {
        const ptx::BlockMatrix input{first + params.quads[step] + band * kBandColumns, down};
        ptx::multiply_async<kSigned, kPanel>(sums + band * kFragmentSums, input, panel, step);
      }
      ptx::commit_products();
      panel.start += kStepEntries;
      if (step + 1 == params.steps) break;
    }
    ptx::wait_for_products<0>();
    ptx::pin(sums);
  } else {
    entries += threadIdx.x / kWarpSize * 2 * down;
#pragma unroll
    for (int& sum : sums) sum = 0;
#pragma unroll 1
    for (int step = 0; step < params.steps; ++step, weights += kStepEntries) {
      const uint32_t quads = params.quads[step];
      WarpInput input;
#pragma unroll
      for (int band = 0; band < kWarpBands; ++band) {
        input[band] = load_fragment<kTier>([&](int pixel, int piece) {
          return entries + (quads & 0xffff) + piece * (quads >> 16) + pixel / 8 * down +
                 band * kBandColumns + pixel % 8;
        });
      }
      multiply_in_warp<kTier, kSigned, kProductDepth>(
          sums, input, reinterpret_cast<const std::byte*>(weights), 0);
    }
  }
}

template <Tier kTier>
__device__ void compute_tile(const Params& params, const Constants& constants,
                             const LaneChannels& channels, const uint4* weights, const uint4* patch,
                             Pixel corner) {
  const Problem& problem = params.problem;
  const TypedImages& output = problem.output;
  const int end = min(corner.y + params.stack * kStemTile.y, output.height);
#pragma unroll 1
  for (int top = corner.y; top < end; top += kStemTile.y) {
    WarpSums sums;
    dispatch_flag(problem.has_signed_input(), [&](auto is_signed) {
      multiply<kTier, decltype(is_signed)::value>(params, weights, patch, sums);
    });
    int pixels[2 * kWarpBands];
#pragma unroll
    for (int line = 0; line < 2 * kWarpBands; ++line) {
      const int y = top + threadIdx.x / kWarpSize * 2 + line % 2;
      const int x = corner.x + line / 2 * kBandColumns + lane_pixel();
      const bool exists = y < output.height && x < output.width;
      pixels[line] = exists ? (corner.image * output.height + y) * output.width + x : kNoPixel;
    }
    store_bands<kWarpBands>(problem, constants, sums, pixels, channels);
    patch += kStemTile.y * problem.filter.stride.y * params.patch.x;
  }
}

template <Tier kTier>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    stem_kernel(const HIGHWAY_IN_PLACE Params params) {
  if constexpr (kTier <= static_cast<Tier>(HIGHWAY_HAS_AMPERE + HIGHWAY_HAS_HOPPER)) {
    extern __shared__ __align__(256) uint4 stem_memory[];
    __shared__ __align__(16) Term terms[kPanel];
    const Problem& problem = params.problem;
    uint4* const weights =
        ptx::shared_pointer<uint4>(ptx::kept_uniform(ptx::shared_address(stem_memory)));
    const auto patch = [&](int turn) {
      return weights + params.steps * kStepEntries +
             (turn & params.patches - 1) * params.patch.y * params.patch.x;
    };
    const auto [first_tile, panel] = params.panels.divide(blockIdx.x);
    const LaneChannels channels(problem, 0, panel * kPanel, terms);

    const Constants constants = problem.constants();
    const uint32_t padding = problem.header().padding;
    if (threadIdx.x < kPanel) terms[threadIdx.x] = problem.terms()[panel * kPanel + threadIdx.x];
    static_assert(kStepEntries == kThreads);
#pragma unroll 4
    for (int step = 0; step < params.steps; ++step) {
      const auto* source =
          reinterpret_cast<const uint4*>(problem.prepared + problem.layout.step_at(0, step));
      copy_piece<kTier>(weights + step * kStepEntries + threadIdx.x,
                        source + panel * kStepEntries + threadIdx.x);
    }

    // The first turn only loads, if there are two patches.
    const int ahead = params.patches - 1;
    for (int turn = -ahead, tile; (tile = first_tile + turn * params.tile_stride) < params.tiles;
         ++turn) {
      const int next = tile + ahead * params.tile_stride;
      if (next < params.tiles) {
        load_patch<kTier>(params, corner_of(params, next), padding, patch(turn + ahead));
      }
      const auto meet = [] {
        if constexpr (kTier != Tier::kBasic) ptx::wait_for_copies();
        if constexpr (kTier == Tier::kHopper) ptx::publish_to_async_units();
        __syncthreads();
      };
      if (ahead == 0) meet();
      if (turn >= 0) {
        compute_tile<kTier>(params, constants, channels, weights, patch(turn),
                            corner_of(params, tile));
      }
      meet();
    }
  }
}

void place_quads(Params& params) {
  const Filter& filter = params.problem.filter;
  const int in_row = ceil_div(filter.size.x, 4);
  // The weights past the last quad are zero, so any entry will do for them.
  const auto distance = [&](int quad) {
    quad = std::min(quad, filter.size.y * in_row - 1);
    return quad / in_row * filter.dilation.y * params.patch.x +
           quad % in_row * stem_quad_gap(filter);
  };
  for (int step = 0; step < params.steps; ++step) {
    const int quad = 2 * (step % (params.steps / params.problem.layout.planes));
    params.quads[step] = distance(quad) | (distance(quad + 1) - distance(quad)) << 16;
  }
}

}  // namespace

void convolve_stem(const ConvolveArgs& args, const Layout& layout, const Context& context) {
  const TypedImages& output = args.output;
  const int panels = layout.rows / kPanel;
  const int most_blocks =
      ceil_div(context.device.multiprocessors * kBlocksPerMultiprocessor, panels);
  const int across = ceil_div(output.width, kStemTile.x);
  const auto down = [&](int stack) { return ceil_div(output.height, stack * kStemTile.y); };
  const auto fits = [&](int stack, int patches) {
    return stem_shared_bytes(args.filter, stack, patches) <= kStemSharedBytes;
  };
  // Stacked tiles share the rows between them, if there are still enough to go round.
  const int stack = fits(2, 2) && output.batch * down(2) * across >= 2 * most_blocks ? 2 : 1;
  const int patches = fits(stack, 2) ? 2 : 1;
  const int tiles = output.batch * down(stack) * across;
  const int blocks = std::min(most_blocks, tiles);
  Params params{Problem(args, layout, kLaneChannels, kGeneralRun)};
  params.panels = Divisor(panels);
  params.tiles_across = Divisor(across);
  params.tiles_down = Divisor(down(stack));
  params.steps = static_cast<int>(layout.steps);
  params.tiles = tiles;
  params.tile_stride = blocks;
  params.stack = stack;
  params.patches = patches;
  params.patch = stem_patch(args.filter, stack);
  params.reads_words = lies_in_runs(args.input, kStemChannels);
  place_quads(params);
  const Tier tier = context.device.tier;
  // It does not overlap the kernel before: it would inherit that one's split of L1 and shared
  // memory.
  Launch(blocks * panels, kThreads, context.stream)
      .with_shared(static_cast<int>(stem_shared_bytes(args.filter, stack, patches)))
      .run(tier == Tier::kHopper   ? stem_kernel<Tier::kHopper>
           : tier == Tier::kAmpere ? stem_kernel<Tier::kAmpere>
                                   : stem_kernel<Tier::kBasic>,
           params);
}

}  // namespace highway_ext::int8::cuda
