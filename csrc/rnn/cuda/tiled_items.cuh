// The order of work on the tiled path, and a block's shared memory.
//
// A *round* is one product followed by one cell. The first has no product, and only writes an
// operand. With a proj_size, the Projection has the even rounds and the layer's own cell the odd.
//
// The items of all rounds are numbered in one run, and are dealt to the blocks in turn. An item
// waits only for its own rows' items of the round before, and for the other splits of its tile,
// which lie on other blocks. So the earliest unfinished tile can always go on.
#pragma once

#include "rnn/cuda/panels.cuh"
#include "rnn/cuda/tile.cuh"
#include "rnn/cuda/tiled_workspace.h"

namespace highway_ext::rnn::cuda::tiled {

struct Item {
  const TiledPhase& phase;
  int round;
  int row_tile;
  int column_tile;
  int split;
  uint32_t earlier;  // items of these rows in the rounds before

  __device__ int tile() const { return row_tile * phase.product.column_tiles + column_tile; }
  __device__ int first_panel() const { return split * phase.product.split_panels; }
  __device__ int panels() const {
    return min(phase.product.split_panels, phase.product.panels - first_panel());
  }
};

// Calls `take` with each of the block's items, from a given round on.
template <typename Take>
__device__ __forceinline__ void for_each_item(const Plan& plan, const TiledLaunch& launch,
                                              int first_round, Take take) {
  uint32_t index = blockIdx.x, earlier = 0;
#pragma unroll 1
  for (int round = 0; round < launch.rounds; ++round) {
    const TiledPhase& phase = launch.phases[round % 2];
    const TiledProduct& product = phase.product;
    const uint32_t count = plan.tiles * product.row_items();
#pragma unroll 1
    for (; index < count; index += gridDim.x) {
      if (round < first_round) continue;
      const auto [tile, split] = phase.splits.divide(index);
      const auto [band, within] = phase.band_tiles.divide(tile);
      const int top = band * product.band;
      const uint32_t height = min(product.band, plan.tiles - top);
      const int column_tile = height == 1 ? within : within / height;
      take(Item{phase, round, static_cast<int>(top + within - column_tile * height), column_tile,
                split, earlier});
    }
    index -= count, earlier += product.row_items();
  }
}

__device__ inline uint32_t* counter_at(std::byte* counters, int index) {
  return reinterpret_cast<uint32_t*>(counters + int64_t{index} * kCounterBytes);
}

// Polls would delay the additions that they wait for, so it rests while more than `near` are still
// to come. A count may wrap around.
__device__ inline void await_count(const uint32_t* counter, uint32_t count, int near) {
  for ([[maybe_unused]] int left = 0;
       (left = static_cast<int>(count - ptx::ld_acquire(counter))) > 0;) {
#if __CUDA_ARCH__ >= 700
    constexpr int kRestNanoseconds = 100;
    if (left > near) __nanosleep(kRestNanoseconds);
#endif
  }
}

// Returns the operand of the item's rows.
__device__ inline std::byte* operand_of(const Plan& plan, const TiledPhase& phase, int row_tile) {
  return phase.operand + int64_t{row_tile} * phase.product.panels * plan.rows * kPanelBytes;
}

// Each has a phase for every item, but those of the sums have none for the first round's.
struct ItemBarriers {
  ptx::Mbarrier round_begun;    // the round before has ended, in the item's rows
  ptx::Mbarrier sums_written;   // by this block's multiplier
  ptx::Mbarrier splits_stored;  // by all the tile's blocks, or at once if it has no splits
  ptx::Mbarrier sums_read;
  ptx::Mbarrier cells_taken;
};
static_assert(sizeof(ItemBarriers) + 2 * kTiledMostStages * sizeof(ptx::Mbarrier) <=
              kTiledBarrierBytes);

// The items that one of a block's roles has behind it, which are those barriers' phases.
struct Progress {
  int items = 0, products = 0;

  __device__ void pass(const Item& item) { ++items, products += item.round > 0 ? 1 : 0; }
};

// The ring is followed by one item's sums, and then by the barriers.
class SharedMemory {
 public:
  __device__ explicit SharedMemory(const Plan& plan) : plan_(plan) {}

  __device__ Ring ring() const {
    return {shared_memory(), reinterpret_cast<std::byte*>(&barriers() + 1), plan_.stages,
            plan_.stage_bytes};
  }
  __device__ std::byte* sums() const { return shared_memory() + plan_.stages * plan_.stage_bytes; }
  __device__ ItemBarriers& barriers() const {
    return *reinterpret_cast<ItemBarriers*>(sums() + plan_.partial_bytes);
  }

 private:
  const Plan& plan_;
};

__device__ inline int sums_bytes(const Plan& plan, const Item& item) {
  return plan.rows * item.phase.product.columns * sizeof(float);
}

// Returns the size of the sums to which each split applies the cell.
__device__ inline int share_bytes(const Item& item) {
  return item.phase.product.split_rows * item.phase.product.columns * sizeof(float);
}

// Returns where one of the splits of the item's tile stores its sums.
__device__ inline std::byte* partial_of(const Plan& plan, const Item& item, int split) {
  return item.phase.partials +
         int64_t{item.tile() * item.phase.product.splits + split} * sums_bytes(plan, item);
}

// The sums are [rows, columns] floats, swizzled so that a wgmma's layout has no bank conflicts.
__device__ inline int place_of_sum(uint32_t columns, uint32_t row, uint32_t column) {
  return (row * columns + (column ^ row % 4 * 8)) * sizeof(float);
}

}  // namespace highway_ext::rnn::cuda::tiled
