// Convolution of up to four input channels, read from any layout.
//
// A pixel is one word, so a tensor core's 32 bytes of depth hold two quads of taps. A block keeps
// one panel of weights in shared memory, and takes tiles of the output in turn. It spreads the
// input under a tile into a halo tile, in which entry x of a row holds the four pixels under output
// x's first quad. That output's other quads are entries further along. So every operand is a
// contiguous part of the halo tile, which the tensor cores read in place.
//
// With two halo tiles, the next is loaded while this one is used. One barrier says both that a halo
// tile is loaded and that the one before it is free.
#include "common/cuda/launch.cuh"
#include "common/cuda/tma.cuh"
#include "int8/cuda/integer_wgmma.cuh"
#include "int8/cuda/launchers.h"
#include "int8/cuda/warp_product.cuh"

namespace highway_ext::int8::cuda {
namespace {

// A warp has two rows of a tile, which are its fragments' halves. A fragment is eight columns wide.
constexpr int kThreadBits = 7, kThreads = 1 << kThreadBits;
static_assert(kThreads == kStemTile.y / 2 * kWarpSize);
constexpr int kWarpFragments = 2;
constexpr int kFragmentColumns = kStemTile.x / kWarpFragments;
constexpr int kBlocksPerMultiprocessor = 4;
constexpr int kStepEntries = kPanel * kProductDepth / kVectorBytes;

using WarpSums = int[kWarpFragments * kFragmentSums];

struct Params {
  Problem problem;
  Divisor panels, tiles_across, tiles_down;
  int steps, tiles, tile_stride, stack, halo_tiles;
  Pair halo_tile;
  bool reads_words;
  // For each step, the low 16 bits are its first quad's offset in the halo tile, and the high 16
  // bits are the second quad's distance from the first.
  uint32_t quads[kMaxStemSteps];
};

// The first output of a tile.
__device__ Pixel corner_of(const Params& params, int tile) {
  const auto [row, across] = params.tiles_across.divide(tile);
  const auto [image, down] = params.tiles_down.divide(row);
  return {image, down * params.stack * kStemTile.y, across * kStemTile.x};
}

// One thread's share of a column of the halo tile's words, all of which lie inside the input.
struct Column {
  const std::byte* source;
  uint32_t* target;
  int64_t source_step;
  int target_step, count;
};

// From Ampere on, the copy is asynchronous.
template <Generation kGeneration, typename T>
__device__ void copy_to_shared(T* shared, const T* global) {
  if constexpr (kGeneration >= Generation::kAmpere) {
    ptx::cp_async(shared, global);
  } else {
    *shared = *global;
  }
}

template <Generation kGeneration>
__device__ void copy_words(Column column) {
#pragma unroll 4
  for (int i = 0; i < column.count;
       ++i, column.source += column.source_step, column.target += column.target_step) {
    copy_to_shared<kGeneration>(column.target, reinterpret_cast<const uint32_t*>(column.source));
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

// The halo tile's words are cut into columns a power of two wide, which the threads share evenly.
template <Generation kGeneration>
__device__ void load_halo_tile(const Params& params, Pixel corner, uint32_t padding,
                               uint4* halo_tile) {
  const Problem& problem = params.problem;
  const TypedImages& input = problem.input;
  const Filter& filter = problem.filter;
  const int words = 4 * params.halo_tile.x;
  const int top = corner.y * filter.stride.y - problem.padding.y;
#pragma unroll 1
  for (int first = 0, bits; first < words; first += 1 << bits) {
    bits = 31 - __clz(min(words - first, kThreads));
    const int word = first + (threadIdx.x & (1 << bits) - 1), step = kThreads >> bits;
    const int x =
        (corner.x + word / 4) * filter.stride.x - problem.padding.x + word % 4 * filter.dilation.x;
    uint32_t* const target = reinterpret_cast<uint32_t*>(halo_tile) + word;
    int row = threadIdx.x >> bits;
    const auto pad_until = [&](int end) {
#pragma unroll 1
      for (; row < end; row += step) target[row * words] = padding;
    };
    pad_until(static_cast<unsigned>(x) < input.width ? min(-top, params.halo_tile.y)
                                                     : params.halo_tile.y);
    const int count = max(min(input.height - top, params.halo_tile.y) - row + step - 1, 0) >>
                      (kThreadBits - bits);
    const Column column{input.data + input.index(corner.image, 0, top + row, x),
                        target + row * words, step * input.row_stride, step * words, count};
    if (params.reads_words) {
      copy_words<kGeneration>(column);
    } else if (input.channels == 3 && input.channel_stride == 1) {
      gather_bytes(column, [](int c) { return min(c, 2); });
    } else {
      gather_bytes(column,
                   [&](int c) { return min(c, input.channels - 1) * input.channel_stride; });
    }
    row += count * step;
    pad_until(params.halo_tile.y);
  }
}

// `entries` points at the start of the halo tile.
template <Generation kGeneration, bool kSigned>
__device__ __forceinline__ void multiply(const Params& params, const uint4* weights,
                                         const uint4* entries, WarpSums& sums) {
  const uint32_t down = params.problem.filter.stride.y * params.halo_tile.x;
  if constexpr (kGeneration == Generation::kHopper) {
    const uint32_t first = ptx::cvta_to_shared(entries) / kVectorBytes;
    ptx::SwizzledMatrix<kProductDepth> panel{ptx::cvta_to_shared(weights) / kVectorBytes};
#pragma unroll
    for (int step = 0; step < kMaxStemSteps; ++step) {
      ptx::wgmma_fence();
#pragma unroll
      for (int fragment = 0; fragment < kWarpFragments; ++fragment) {
        const ptx::UnswizzledMatrix input{first + params.quads[step] + fragment * kFragmentColumns,
                                          down};
        ptx::wgmma_int8<kSigned, kPanel>(sums + fragment * kFragmentSums, input, panel, step);
      }
      ptx::wgmma_commit_group();
      panel.start += kStepEntries;
      if (step + 1 == params.steps) break;
    }
    ptx::wgmma_wait_group<0>();
    ptx::fence_accumulators(sums);
  } else {
    entries += threadIdx.x / kWarpSize * 2 * down;
#pragma unroll
    for (int& sum : sums) sum = 0;
#pragma unroll 1
    for (int step = 0; step < params.steps; ++step, weights += kStepEntries) {
      const uint32_t quads = params.quads[step];
      Operands<kWarpFragments> operands;
#pragma unroll
      for (int fragment = 0; fragment < kWarpFragments; ++fragment) {
        operands.input[fragment] = load_fragment<kGeneration>([&](int pixel, int vector) {
          return entries + (quads & 0xffff) + vector * (quads >> 16) + pixel / 8 * down +
                 fragment * kFragmentColumns + pixel % 8;
        });
      }
      multiply_in_warp<kGeneration, kSigned>(
          sums, operands,
          LaneRows<kGeneration, kProductDepth>::of_weights(ptx::cvta_to_shared(weights)), 0);
    }
  }
}

template <Generation kGeneration, bool kPacked>
__device__ __forceinline__ void compute_tile(const Params& params, const Constants& constants,
                                             const LaneChannels& channels, const uint4* weights,
                                             const uint4* halo_tile, Pixel corner) {
  const Problem& problem = params.problem;
  const TypedImages& output = problem.output;
  const int end = min(corner.y + params.stack * kStemTile.y, output.height);
#pragma unroll 1
  for (int top = corner.y; top < end; top += kStemTile.y) {
    WarpSums sums;
    dispatch_flag(problem.has_signed_input(), [&](auto is_signed) {
      multiply<kGeneration, decltype(is_signed)::value>(params, weights, halo_tile, sums);
    });
    int pixels[2 * kWarpFragments];
#pragma unroll
    for (int line = 0; line < 2 * kWarpFragments; ++line) {
      const int y = top + threadIdx.x / kWarpSize * 2 + line % 2;
      const int x = corner.x + line / 2 * kFragmentColumns + lane_pixel();
      const bool exists = y < output.height && x < output.width;
      pixels[line] = exists ? (corner.image * output.height + y) * output.width + x : kNoPixel;
    }
    store_fragments<kPacked, kWarpFragments>(problem, constants, sums, pixels, channels);
    halo_tile += kStemTile.y * problem.filter.stride.y * params.halo_tile.x;
  }
}

template <Generation kGeneration, bool kPacked>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    stem_kernel(const HIGHWAY_GRID_CONSTANT Params params) {
  if constexpr (kGeneration <= kCompiled) {
    extern __shared__ __align__(256) uint4 stem_memory[];
    __shared__ __align__(16) uint32_t tables[kWeightZeroPoints * kPanel];
    const Problem& problem = params.problem;
    uint4* const weights =
        ptx::cvta_from_shared<uint4>(ptx::warp_uniform(ptx::cvta_to_shared(stem_memory)));
    const auto halo_tile = [&](int iteration) {
      return weights + params.steps * kStepEntries +
             (iteration & params.halo_tiles - 1) * params.halo_tile.y * params.halo_tile.x;
    };
    const auto [first_tile, panel] = params.panels.divide(blockIdx.x);
    const LaneChannels channels(problem, 0, panel * kPanel, {tables, kPanel});

    const Constants constants = problem.constants();
    const uint32_t padding = problem.header().padding;
    for (int i = threadIdx.x; i < problem.layout.tables * kPanel; i += kThreads) {
      tables[i] = problem.tables()[i / kPanel * problem.layout.rows + panel * kPanel + i % kPanel];
    }
    static_assert(kStepEntries == kThreads);
#pragma unroll 4
    for (int step = 0; step < params.steps; ++step) {
      const auto* source =
          reinterpret_cast<const uint4*>(problem.prepared + problem.layout.step_at(0, step));
      copy_to_shared<kGeneration>(weights + step * kStepEntries + threadIdx.x,
                                  source + panel * kStepEntries + threadIdx.x);
    }

    // With two halo tiles, the first iteration only loads.
    const int ahead = params.halo_tiles - 1;
    for (int iteration = -ahead, tile;
         (tile = first_tile + iteration * params.tile_stride) < params.tiles; ++iteration) {
      const int next = tile + ahead * params.tile_stride;
      if (next < params.tiles) {
        load_halo_tile<kGeneration>(params, corner_of(params, next), padding,
                                    halo_tile(iteration + ahead));
      }
      const auto wait_for_loads = [] {
        if constexpr (kGeneration >= Generation::kAmpere) ptx::cp_async_wait_all();
        if constexpr (kGeneration == Generation::kHopper) ptx::fence_proxy_async_shared();
        __syncthreads();
      };
      if (ahead == 0) wait_for_loads();
      if (iteration >= 0) {
        compute_tile<kGeneration, kPacked>(params, constants, channels, weights,
                                           halo_tile(iteration), corner_of(params, tile));
      }
      wait_for_loads();
    }
  }
}

template <bool kPacked>
auto kernel_for(Generation generation) {
  return std::array{
      stem_kernel<Generation::kPascal, kPacked>, stem_kernel<Generation::kTuring, kPacked>,
      stem_kernel<Generation::kAmpere, kPacked>, stem_kernel<Generation::kHopper, kPacked>}
      .at(static_cast<size_t>(generation));
}

void place_quads(Params& params) {
  const Filter& filter = params.problem.filter;
  const int in_row = ceil_div(filter.size.x, 4);
  // The weights past the last quad are zero, so any entry will do for them.
  const auto distance = [&](int quad) {
    quad = std::min(quad, filter.size.y * in_row - 1);
    return quad / in_row * filter.dilation.y * params.halo_tile.x +
           quad % in_row * stem_quad_gap(filter);
  };
  for (int step = 0; step < params.steps; ++step) {
    const int quad = 2 * (step % (params.steps / params.problem.layout.limbs));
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
  const auto fits = [&](int stack, int halo_tiles) {
    return stem_shared_bytes(args.filter, stack, halo_tiles) <= kStemSharedBytes;
  };
  // Stacked tiles share the rows between them, if there are still enough to go round.
  const int stack = fits(2, 2) && output.batch * down(2) * across >= 2 * most_blocks ? 2 : 1;
  const int halo_tiles = fits(stack, 2) ? 2 : 1;
  const int tiles = output.batch * down(stack) * across;
  const int blocks = std::min(most_blocks, tiles);
  Params params{Problem(args, layout, kLaneChannels)};
  params.panels = Divisor(panels);
  params.tiles_across = Divisor(across);
  params.tiles_down = Divisor(down(stack));
  params.steps = static_cast<int>(layout.steps);
  params.tiles = tiles;
  params.tile_stride = blocks;
  params.stack = stack;
  params.halo_tiles = halo_tiles;
  params.halo_tile = stem_halo_tile(args.filter, stack);
  params.reads_words = lies_in_runs(args.input, kStemChannels);
  place_quads(params);
  const Generation generation = context.generation;
  // This is not a dependent launch, because it would then inherit the previous kernel's split
  // between L1 and shared memory.
  Launch(blocks * panels, kThreads, context.stream)
      .with_shared(static_cast<int>(stem_shared_bytes(args.filter, stack, halo_tiles)))
      .run(params.problem.packed ? kernel_for<true>(generation) : kernel_for<false>(generation),
           params);
}

}  // namespace highway_ext::int8::cuda
