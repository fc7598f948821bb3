// Dense convolution without TMA, as an implicit GEMM. tiles.h has the shapes of its tiles.
//
// A block takes tiles in turn. A stage holds the next kDepth bytes of every pixel's window and of
// every row of weights. Each thread loads the same 16 bytes of several of those, so it computes
// only one tap for each stage. From Ampere on, cp.async fills a ring of slots. Older cards have two
// slots, and a stage waits in registers on its way to one. The loads run on into the next tile, so
// they overlap the epilogue.
//
// One barrier for each stage says both that this stage is loaded and that the one before is free.
// Warps with many sums are too few to hide each other's waits. So they *look ahead*: they read each
// product's operands during the product before it, even across that barrier.
#include <climits>

#include "common/cuda/launch.cuh"
#include "int8/cuda/gathering.cuh"
#include "int8/cuda/launchers.h"

namespace highway_ext::int8::cuda {
namespace gathering {

// In an unnamed namespace, nvcc would warn of every member for the tiles that a card leaves out.
template <int kIndex>
struct Config {
  static constexpr Tile kTile = kTiles[kIndex];
  static constexpr Generation kGeneration = kTile.generation;
  static constexpr int kFragments = kTile.fragments, kDown = kTile.down;
  static constexpr int kPixels = kTile.pixels(), kColumns = kTile.columns(), kDepth = kTile.depth;
  static constexpr int kThreads = kTile.threads(), kBlocks = kTile.blocks;
  static constexpr int kSlots = kTile.slots, kStageBytes = kTile.stage_bytes();
  static constexpr bool kLooksAhead = kTile.has(Trait::kLooksAhead),
                        kIsGeneral = kTile.has(kGeneral);
  static constexpr bool kLoadsFirst = kTile.has(kLoadsResidualFirst);
  static constexpr bool kIsAsync = kGeneration == Generation::kAmpere;
  static constexpr int kVectors = kDepth / kVectorBytes;
  static constexpr int kLinesAtOnce = kThreads / kVectors;  // pixels or rows
  static constexpr int kWindows = kPixels / kLinesAtOnce, kRows = kColumns / kLinesAtOnce;
  static constexpr int kProducts = kDepth / kProductDepth;
  // A stage's loads are spread over so many of its products.
  static constexpr int kParts = kIsAsync ? kProducts - kLooksAhead : 1;
};

}  // namespace gathering

namespace {

using namespace gathering;

__device__ uint32_t first_slot() {
  extern __shared__ __align__(128) std::byte memory[];
  return ptx::cvta_to_shared(memory);
}

// Returns where a warp's part of a tile starts.
template <typename C>
__device__ Corner warp_corner(Corner tile) {
  const unsigned warp = threadIdx.x / kWarpSize;
  tile.pixel += warp % C::kDown * C::kFragments * kFragmentPixels;
  tile.row += warp / C::kDown * kPanel;
  return tile;
}

// Where a lane reads its operands, in the stage at the offset `slot`.
template <typename C>
class Reader {
 public:
  using Rows = LaneRows<C::kGeneration, C::kDepth>;

  __device__ Reader() {
    const Corner corner = warp_corner<C>({0, 0, C::kPixels});
    input_ = ptx::keep_in_register(Rows::of_input(first_slot() + corner.pixel * C::kDepth).address);
    panel_ = ptx::keep_in_register(Rows::of_weights(first_slot() + corner.row * C::kDepth).address);
  }

  __device__ Rows panel(int slot) const { return {panel_ + slot}; }

  __device__ Operands<C::kFragments> input(int slot, int product) const {
    Operands<C::kFragments> operands;
#pragma unroll
    for (int i = 0; i < C::kFragments; ++i) {
      operands.input[i] = Rows{input_ + slot}.fragment(i, product * kProductDepth);
    }
    return operands;
  }

  __device__ Operands<C::kFragments> both(int slot, int product) const {
    Operands<C::kFragments> operands = input(slot, product);
    panel(slot).load_panel(operands.weights, product * kProductDepth);
    return operands;
  }

 private:
  uint32_t input_, panel_;
};

// One thread's share of the loads. Past the end of the sums the input is zero, so the weights there
// need no loading. Nor do those past the last row, whose sums are dropped.
template <typename C>
class Pipeline {
 public:
  __device__ explicit Pipeline(const Params& params)
      : params_(params),
        padding_(params.problem.header().padding),
        place_(
            ptx::keep_in_register(first_slot() + swizzle(threadIdx.x * kVectorBytes, C::kDepth))),
        tile_(blockIdx.x - gridDim.x) {
#pragma unroll 1
    for (int stage = 0; stage < C::kSlots - 1; ++stage) {
      const Slice slice = next_slice();
#pragma unroll
      for (int part = 0; part < C::kParts; ++part) request(slice, part);
    }
  }

  // Returns the offset of the oldest stage, which follows the slot that is filled next.
  __device__ int oldest() const { return after(free_); }

  // Waits for the oldest stage. From here on, the one before it must not be read.
  __device__ void wait() const {
    if constexpr (C::kIsAsync) {
      ptx::cp_async_wait_group<C::kSlots - 2>();
    } else {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) *place(oldest(), i) = held_[i];
    }
    __syncthreads();
  }

  // Returns what the next stage to be loaded holds. After the last tile, that is nothing.
  __device__ Slice next_slice() {
    if (stages_left_ == 0) start_tile();
    const Slice slice(params_, row_, depth_);
    --stages_left_;
    depth_ += C::kDepth;
    return slice;
  }

  // Starts a part of that stage's loads. All its parts come between one `wait` and the next.
  __device__ void request(const Slice& slice, int part) {
    const Problem& problem = params_.problem;
    const uint32_t filler = slice.exists ? padding_ : 0;
    const auto is_due = [&](int i) { return i * C::kParts / kLoads == part; };
#pragma unroll
    for (int i = 0; i < C::kWindows; ++i) {
      if (!is_due(i)) continue;
      if constexpr (!C::kIsAsync) held_[i] = {filler, filler, filler, filler};
      load(windows_[i].has(problem, slice), i, windows_[i].at(problem, slice));
    }
#pragma unroll
    for (int i = C::kWindows; i < kLoads; ++i) {
      const int rows = (i - C::kWindows) * C::kLinesAtOnce;
      if (is_due(i))
        load(slice.exists & (rows < kPanel || has_second_panel_), i, slice.weights(rows));
    }
    if constexpr (C::kIsAsync) {
#pragma unroll
      for (int i = 0; i < C::kWindows; ++i) {
        if (is_due(i)) ptx::st_shared_if(!windows_[i].has(problem, slice), place(free_, i), filler);
      }
      if (part == C::kParts - 1) ptx::cp_async_commit_group();
    }
    if (part == C::kParts - 1) free_ = after(free_);
  }

 private:
  static constexpr int kLoads = C::kWindows + C::kRows;
  static_assert(C::kColumns <= 2 * kPanel && C::kLinesAtOnce <= kPanel);

  __device__ void start_tile() {
    tile_ += gridDim.x;
    if (tile_ >= params_.tiles) {
      stages_left_ = INT_MAX;
      return;
    }
    const Corner corner = Corner::of_tile(params_, tile_, C::kPixels, C::kColumns);
    const int line = threadIdx.x / C::kVectors;
    row_ = WeightRow(params_.problem, corner.merged_group, corner.row + line);
    has_second_panel_ = corner.row + kPanel < params_.problem.layout.rows;
    stages_left_ = params_.stages;
    depth_ = threadIdx.x % C::kVectors * kVectorBytes;
#pragma unroll
    for (int i = 0; i < C::kWindows; ++i) {
      windows_[i] = Window(params_, corner.pixel + line + i * C::kLinesAtOnce);
    }
    prefetch_for_epilogue<C::kFragments>(params_, warp_corner<C>(corner));
  }

  __device__ uint4* place(int slot, int i) const {
    return ptx::cvta_from_shared<uint4>(place_ + slot + i * C::kThreads * kVectorBytes);
  }

  __device__ static int after(int slot) {
    return slot == (C::kSlots - 1) * C::kStageBytes ? 0 : slot + C::kStageBytes;
  }

  __device__ void load(bool wanted, int i, const std::byte* source) {
    if constexpr (C::kIsAsync) {
      constexpr bool kCaches = (C::kTile.traits & kCachesInput) != 0;
      const bool is_cached = kCaches && i < C::kWindows;
      is_cached ? ptx::cp_async_if<true>(wanted, place(free_, i), source)
                : ptx::cp_async_if<false>(wanted, place(free_, i), source);
    } else {
      ptx::ld_global_if(wanted, held_[i], source);
    }
  }

  const Params& params_;
  uint32_t padding_;
  uint32_t place_;  // the address of the thread's first vector, in the first slot
  int free_ = 0;    // the offset of the slot that is filled next
  // The rest describe the tile that is being loaded.
  int tile_, stages_left_ = 0;
  unsigned depth_ = 0;
  bool has_second_panel_ = false;
  WeightRow row_{};
  Window windows_[C::kWindows]{};
  uint4 held_[kLoads]{};
};

// A warp that looks ahead has already waited for the first stage, and so it does for the next tile.
template <typename C, bool kSigned>
__device__ __forceinline__ void multiply(int stages, Pipeline<C>& pipeline, Reader<C> reader,
                                         int* sums) {
  if constexpr (C::kLooksAhead) {
    auto operands = reader.both(pipeline.oldest(), 0);
#pragma unroll 1
    for (; stages > 0; --stages) {
      const Slice slice = pipeline.next_slice();
      const int slot = pipeline.oldest();
#pragma unroll
      for (int product = 0; product < C::kProducts; ++product) {
        const bool is_last = product == C::kProducts - 1;
        if (is_last) pipeline.wait();
        const auto next =
            is_last ? reader.both(pipeline.oldest(), 0) : reader.both(slot, product + 1);
        if (product < C::kParts) pipeline.request(slice, product);
        multiply_operands<C::kGeneration, kSigned>(sums, operands);
        operands = next;
      }
    }
  } else {
#pragma unroll 1
    for (; stages > 0; --stages) {
      const Slice slice = pipeline.next_slice();
      const int slot = pipeline.oldest();
      pipeline.wait();
      if constexpr (!C::kIsAsync) pipeline.request(slice, 0);
#pragma unroll
      for (int product = 0; product < C::kProducts; ++product) {
        auto operands = reader.input(slot, product);
        multiply_in_warp<C::kGeneration, kSigned>(sums, operands, reader.panel(slot),
                                                  product * kProductDepth);
        if constexpr (C::kIsAsync) pipeline.request(slice, product);
      }
    }
  }
}

template <typename C, bool kPacked>
__global__ void __launch_bounds__(C::kThreads, C::kBlocks)
    gathered_kernel(const HIGHWAY_GRID_CONSTANT Params params) {
  if constexpr (C::kGeneration <= kCompiled) {
    Pipeline<C> pipeline(params);
    const Reader<C> reader;
    if constexpr (C::kLooksAhead) pipeline.wait();
#pragma unroll 1
    for (int tile = blockIdx.x; tile < params.tiles; tile += gridDim.x) {
      const auto corner = [&] {
        return warp_corner<C>(Corner::of_tile(params, tile, C::kPixels, C::kColumns));
      };
      constexpr bool kLoadsFirst = kPacked && C::kLoadsFirst;
      LaneResidual<C::kFragments> residual;
      if constexpr (kLoadsFirst) residual = residual_of_tile<C::kFragments>(params, corner());
      int sums[C::kFragments * kFragmentSums]{};
      dispatch_flag(params.problem.has_signed_input(), [&](auto is_signed) {
        multiply<C, decltype(is_signed)::value>(params.stages, pipeline, reader, sums);
      });
      store_tile<kPacked, C::kFragments>(params, params.problem.constants(), sums, corner(),
                                         kLoadsFirst ? &residual : nullptr);
    }
  }
}

}  // namespace

void convolve_gathered(const ConvolveArgs& args, const Layout& layout, int tile,
                       const int32_t* window_sums, const Context& context) {
  const Tiling tiling(kTiles[tile], args, layout, context.device);
  const Params params(Problem(args, layout, kLaneChannels, window_sums), tiling);
  const int blocks = std::min(params.tiles, tiling.resident * context.device.multiprocessors);
  with_tile(tile, [&](auto index) {
    if constexpr (kTiles[decltype(index)::value].splits == 0) {
      using C = Config<decltype(index)::value>;
      Launch(blocks, C::kThreads, context.stream)
          .with_shared(tiling.shared_bytes)
          .run(params.is_packed() ? gathered_kernel<C, true> : gathered_kernel<C, !C::kIsGeneral>,
               params);
    }
  });
}

}  // namespace highway_ext::int8::cuda
