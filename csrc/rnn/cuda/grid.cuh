// The parts that the two grid kernels share: the division into roles, and a tile's shared memory.
//
// A round trip through L2 takes several times as long as a tile's product. So each cell warp owns
// one group of one tile, and the MMA warps work on the other tiles while that one is on its way.
// In the forward pass, two warps divide a group's rows if there are enough.
#pragma once

#include "common/cuda/launch.cuh"
#include "rnn/cuda/stamps.cuh"
#include "rnn/cuda/weights.cuh"

namespace highway_ext::rnn::cuda {

inline constexpr int kGridCellUnits = kGroupUnits * kTileRows / kWarpSize;

// The two roles hand a tile back and forth, once in each step, by a barrier for each direction.
// Turing has no mbarrier, and uses named barriers. racecheck cannot follow an arrival at those.
class GridTile {
 public:
  __device__ GridTile(const Plan& plan, int index) : plan_(plan), index_(index) {}

  // The whole block calls this.
  __device__ static void init_all(const Plan& plan) {
    if (!uses_mbarriers(plan)) return;
    if (threadIdx.x < plan.tiles) {
      const GridTile tile(plan, threadIdx.x);
      tile.mbarrier(kToMmaWarps).init(plan.groups * plan.group_warps * kWarpSize);
      tile.mbarrier(kToCellWarps).init(plan.mma_warps * kWarpSize);
    }
    __syncthreads();
  }

  __device__ std::byte* operand() const { return base() + kBarrierBytes; }
  __device__ std::byte* partials() const { return operand() + plan_.operand_bytes; }

  __device__ void give_to_mma_warps() const { arrive(kToMmaWarps); }
  __device__ void await_cell_warps(int steps_done) const { wait(kToMmaWarps, steps_done); }
  __device__ void give_to_cell_warps() const { arrive(kToCellWarps); }
  __device__ void await_mma_warps(int steps_done) const { wait(kToCellWarps, steps_done); }

 private:
  static constexpr int kToMmaWarps = 0, kToCellWarps = 1;

  __device__ static bool uses_mbarriers(const Plan& plan) {
    return HIGHWAY_HAS_AMPERE && !plan.as_turing;
  }

  __device__ std::byte* base() const {
    return shared_memory() + plan_.spilled_bytes + index_ * plan_.tile_bytes;
  }
  __device__ ptx::Mbarrier& mbarrier(int direction) const {
    return reinterpret_cast<ptx::Mbarrier*>(base())[direction];
  }
  __device__ int name(int direction) const { return 1 + direction * kCellWarps + index_; }
  __device__ int threads() const {
    return (plan_.mma_warps + plan_.groups * plan_.group_warps) * kWarpSize;
  }

  __device__ void arrive(int direction) const {
    if (uses_mbarriers(plan_)) return mbarrier(direction).arrive();
    __syncwarp();
    ptx::bar_arrive(name(direction), threads());
  }

  __device__ void wait(int direction, int steps_done) const {
    if (uses_mbarriers(plan_)) return mbarrier(direction).wait(steps_done);
    __syncwarp();
    ptx::bar_sync(name(direction), threads());
  }

  const Plan& plan_;
  int index_;
};

// Here a partial has a float4 for each row and *quad* of units, which is a cell thread's share. It
// is swizzled so that neither those loads nor the MMA warp's stores have bank conflicts.
__device__ inline int quad_offset(unsigned row, unsigned quad) {
  return (row % 2 * 16 + quad * 4 + (row / 2 ^ (row % 2 * 2 + quad / 2))) * sizeof(float4);
}

// Calls `store(offset, word)` with each of the two words that an MMA warp's lane has of a partial.
template <typename Store>
__device__ __forceinline__ void for_words_of(const float4& sums, Store store) {
  const unsigned lane = lane_index(), half = lane / 4 % 2 * sizeof(uint2);
  store(quad_offset(lane % 4 * 2, lane / 8) + half,
        uint2{__float_as_uint(sums.x), __float_as_uint(sums.z)});
  store(quad_offset(lane % 4 * 2 + 1, lane / 8) + half,
        uint2{__float_as_uint(sums.y), __float_as_uint(sums.w)});
}

__device__ inline void store_partial(std::byte* shared, const float4& sums) {
  for_words_of(sums,
               [&](int offset, uint2 word) { *reinterpret_cast<uint2*>(shared + offset) = word; });
}

// Adds `count` sets of kSums adjacent partials in shared memory, in a fixed order. `first` points
// at the thread's units of a quad.
template <int kSums, int kUnits>
__device__ void add_quads(Vector<float, kUnits>* sums, const std::byte* first, int count) {
  const auto add = [&](int sets) {
#pragma unroll
    for (int i = 0; i < sets * kSums; ++i, first += kPartialBytes) {
      const auto terms = *reinterpret_cast<const Vector<float, kUnits>*>(first);
#pragma unroll
      for (int unit = 0; unit < kUnits; ++unit) sums[i % kSums][unit] += terms[unit];
    }
  };
  if (kUnits < kGridCellUnits && count == kMmaWarps) return add(kMmaWarps);
#pragma unroll 1
  for (; count >= 4; count -= 4) add(4);
#pragma unroll 1
  for (; count > 0; --count) add(1);
}

__device__ inline OperandBuffer operand_buffer(const Plan& plan, const Workspace& workspace,
                                               int tile, int slot, int steps_done) {
  const auto exchange = Exchange::for_operands(plan, workspace);
  return {exchange.contents(exchange.buffer_of(tile, slot, steps_done)), plan.exchanged_slices,
          Stamp(steps_done)};
}

// Runs the block's two roles. `multiply` gets the warp's index, and whether it has only Turing's
// mma, as a type. `run_cells` gets the indices of its tile, and of its group among the block's.
template <typename T, bool kMovesRegisters = false, typename Multiply, typename RunCells>
__device__ __forceinline__ void run_grid_roles(const Plan& plan, Multiply multiply,
                                               RunCells run_cells) {
  if constexpr (kHasMma<T>) {
    GridTile::init_all(plan);
    const int warp = warp_index(), cell_warp = (warp - kMmaWarps) / plan.group_warps;
    if (warp < kMmaWarps) {
      if constexpr (kMovesRegisters) ptx::setmaxnreg_inc<200>();
      if (warp >= plan.mma_warps) return;
      with_mma_kind<T>(plan, [&](auto as_turing) { multiply(warp, as_turing); });
    } else {
      if constexpr (kMovesRegisters) ptx::setmaxnreg_dec<104>();
      if (cell_warp < plan.tiles * plan.groups) {
        run_cells(cell_warp / plan.groups, cell_warp % plan.groups);
      }
    }
  }
}

// Blocks that wait for each other must be resident together.
template <typename Kernel, typename... Arguments>
void launch_grid(Kernel kernel, const Plan& plan, cudaStream_t stream,
                 const Arguments&... arguments) {
  Launch(dim3(plan.blocks, plan.replicas), kBlockThreads, stream)
      .cooperatively()
      .with_shared(plan.shared_bytes())
      .run(kernel, arguments...);
}

}  // namespace highway_ext::rnn::cuda
