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
  __device__ int first_panel() const { return split * phase.product.split_panels(); }
  __device__ int panels() const {
    return min(phase.product.split_panels(), phase.product.panels - first_panel());
  }
};

// Calls `take` with each of the block's items, from a given round on.
template <typename Take>
__device__ __forceinline__ void for_each_item(const Plan& plan, const TiledLaunch& launch,
                                              int first_round, Take take) {
  const int size = plan.cluster_blocks(), rank = blockIdx.x % size, tiles = plan.tiles / plan.down;
  uint32_t index = blockIdx.x / size, earlier = 0;
#pragma unroll 1
  for (int round = 0; round < launch.rounds; ++round) {
    const TiledPhase& phase = launch.phases[round % 2];
    const TiledProduct& product = phase.product;
    const uint32_t count = plan.tiles * product.row_items() / size;
#pragma unroll 1
    for (; index < count; index += gridDim.x / size) {
      if (round < first_round) continue;
      const uint32_t tile = index / product.splits,
                     band_tiles = product.band * product.column_tiles / plan.across;
      const int top = tile / band_tiles * product.band, height = min(product.band, tiles - top);
      const int within = tile % band_tiles;
      take(Item{phase, round, (top + within % height) * plan.down + rank / plan.across,
                within / height * plan.across + rank % plan.across,
                static_cast<int>(index % product.splits), earlier});
    }
    index -= count, earlier += product.row_items();
  }
}

__device__ inline Sharers sharers_of_operand(const Plan& plan) {
  const int rank = blockIdx.x % plan.cluster_blocks(), own = rank % plan.across;
  return {plan.across, own, static_cast<uint16_t>((1 << plan.across) - 1 << rank - own)};
}

__device__ inline Sharers sharers_of_weights(const Plan& plan) {
  const int rank = blockIdx.x % plan.cluster_blocks();
  return {plan.down, rank / plan.across,
          static_cast<uint16_t>((plan.down - 1 << plan.across | 1) << rank % plan.across)};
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

// The ring is followed by one item's sums, and then by the barriers.
class SharedMemory {
 public:
  __device__ explicit SharedMemory(const Plan& plan) : plan_(plan) {}

  __device__ Ring ring() const {
    return {shared_memory(), barriers() + 2 * sizeof(ptx::Mbarrier), plan_.stages,
            plan_.stage_bytes};
  }
  __device__ std::byte* sums() const { return shared_memory() + plan_.stages * plan_.stage_bytes; }
  __device__ ptx::Mbarrier& sums_written() const {
    return reinterpret_cast<ptx::Mbarrier*>(barriers())[0];
  }
  __device__ ptx::Mbarrier& sums_read() const {
    return reinterpret_cast<ptx::Mbarrier*>(barriers())[1];
  }

 private:
  __device__ std::byte* barriers() const { return sums() + plan_.partial_bytes; }

  const Plan& plan_;
};

// The sums are [rows, columns] floats, swizzled so that a wgmma's layout has no bank conflicts.
__device__ inline int place_of_sum(uint32_t columns, uint32_t row, uint32_t column) {
  return (row * columns + (column ^ row % 4 * 8)) * sizeof(float);
}

}  // namespace highway_ext::rnn::cuda::tiled
