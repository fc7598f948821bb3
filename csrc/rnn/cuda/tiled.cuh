// The parts that the two tiled kernels share. They are for layers whose weights no chip can hold,
// and for a proj_size. A step is a matrix product in tiles, whose epilogue is the cell.
//
// A block has four roles, which go through its items (tiled_items.cuh) each at its own pace:
//
//   two producers    stream the weights and the operand from L2 through a ring. Only the second
//                    waits for the round before, so the weights are there when the operand comes.
//   one warpgroup    multiplies them, and leaves the sums in shared memory.
//   two warpgroups   apply the cell to those, while the next item is multiplied.
//   a herald         does all the waiting and signalling between those and other blocks, whose
//                    fences would keep them from their next item.
//
// If a tile has splits, each stores its sums in global memory. Each then adds up all the splits'
// sums for a share of the rows, in a fixed order.
//
// A row's counter protects its state, its operands and its partials. Rounds write the two operand
// buffers in turn, and a round starts only when every reader of the buffer that it writes is done.
#pragma once

#include <algorithm>

#include "common/cuda/launch.cuh"
#include "rnn/cuda/steps.cuh"
#include "rnn/cuda/tiled_share.cuh"

namespace highway_ext::rnn::cuda::tiled {

inline constexpr int kThreads = 2 * kWarpgroupThreads + kTiledCellThreads;

// Copies an item's panels, each of `rows` rows, to `offset` in the next stages.
__device__ __forceinline__ void fill_stages(Ring& ring, int offset, const std::byte* panels,
                                            int rows, int count, int stage_panels) {
  const int bytes = rows * kPanelBytes;
#pragma unroll 1
  for (; count > 0; count -= stage_panels, panels += stage_panels * bytes, ring.advance()) {
    ring.fill(offset, panels, min(count, stage_panels) * bytes);
  }
}

__device__ inline void produce_weights(const Plan& plan, const TiledLaunch& launch) {
  Ring ring = SharedMemory(plan).ring();
  for_each_item(plan, launch, 1, [&](const Item& item) {
    const TiledProduct& product = item.phase.product;
    const int64_t first = int64_t{item.column_tile} * product.panels + item.first_panel();
    fill_stages(ring, product.stage_panels * plan.rows * kPanelBytes,
                item.phase.weights + first * product.columns * kPanelBytes, product.columns,
                item.panels(), product.stage_panels);
  });
}

__device__ inline void produce_operands(const Plan& plan, const TiledLaunch& launch) {
  Ring ring = SharedMemory(plan).ring();
  for_each_item(plan, launch, 1, [&](const Item& item) {
    const int panels = item.panels();
    const std::byte* first =
        operand_of(plan, item.phase, item.row_tile) + item.first_panel() * plan.rows * kPanelBytes;
    await_count(counter_at(launch.row_counters, item.row_tile), item.earlier,
                launch.phases[(item.round + 1) % 2].product.row_items());
    ptx::fence_proxy_async_global();
    fill_stages(ring, 0, first, plan.rows, panels, item.phase.product.stage_panels);
  });
}

__device__ inline void run_herald(const Plan& plan, const TiledLaunch& launch) {
  const SharedMemory shared(plan);
  ItemBarriers& barriers = shared.barriers();
  Progress progress;
  for_each_item(plan, launch, 0, [&](const Item& item) {
    uint32_t* finished = counter_at(launch.row_counters, item.row_tile);
    const int splits = item.phase.product.splits;
    await_count(finished, item.earlier, 0);
    barriers.round_begun.arrive();
    if (item.round > 0 && splits > 1) {
      uint32_t* stored = counter_at(item.phase.tile_counters, item.tile());
      // No other block reads the sums of this split's own rows.
      const int all = sums_bytes(plan, item), before = min(item.split * share_bytes(item), all);
      const int after = before + share_bytes(item);
      std::byte* partial = partial_of(plan, item, item.split);
      const uint32_t sums = ptx::cvta_to_shared(shared.sums());
      barriers.sums_written.wait(progress.products);
      if (before > 0) ptx::cp_async_bulk_to_global(partial, sums, before);
      if (after < all) ptx::cp_async_bulk_to_global(partial + after, sums + after, all - after);
      ptx::cp_async_bulk_wait_all();
      ptx::fence_proxy_async_global();
      ptx::red_release_add_one(stored);
      await_count(stored, (item.round + 1U) / 2 * splits, splits);
    }
    if (item.round > 0) barriers.splits_stored.arrive();
    barriers.cells_taken.wait(progress.items);
    ptx::red_release_add_one(finished);
    progress.pass(item);
  });
}

// `done` counts the items that the block has multiplied before.
template <typename T, int kColumns, int kHalves>
__device__ __forceinline__ void multiply(const Plan& plan, int panels, int stage_panels, int done,
                                         Ring& ring) {
  float sums[kHalves][kColumns / 2] = {};
  ptx::Mbarrier* finished = nullptr;
#pragma unroll
  for (auto& half : sums) ptx::fence_accumulators(half);
#pragma unroll 1
  for (int left = panels; left > 0; left -= stage_panels, ring.advance()) {
    Panel operand{ring.address() / 16}, weights = operand + stage_panels * plan.rows * kPanelBytes;
    ring.full().wait(ring.phase());
    int panel = min(left, stage_panels);
#pragma unroll 1
    do {
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < kStageSlices * kHalves; ++i) {
        const int half = i % kHalves, byte = i / kHalves * kSliceBytes;
        ptx::wgmma_float<T>(sums[half], operand + (half * kBulkTileRows * kPanelBytes + byte),
                            weights + byte, 1);
      }
      operand = operand + plan.rows * kPanelBytes, weights = weights + kColumns * kPanelBytes;
      ptx::wgmma_commit_group();
      ptx::wgmma_wait_group<1>();
      if (finished != nullptr && lane_index() == 0) finished->arrive();
      finished = nullptr;
    } while (--panel > 0);
    finished = &ring.empty();
  }
  const SharedMemory shared(plan);
  if (done > 0) shared.barriers().sums_read.wait(done - 1);
  ptx::wgmma_wait_group<0>();
#pragma unroll
  for (auto& half : sums) ptx::fence_accumulators(half);
  if (lane_index() == 0) finished->arrive();

  const int warp = threadIdx.x / kWarpSize, line = lane_index() / 4;
#pragma unroll
  for (int i = 0; i < 2 * kHalves; ++i) {
    const int top = i / 2 * kBulkTileRows + warp * 16 + i % 2 * 8;
    if (top >= plan.rows) break;
    std::byte* first = shared.sums() + top * kColumns * sizeof(float);
#pragma unroll
    for (int column = 0; column < kColumns; column += 8) {
      const float* pair = &sums[i / 2][column / 2 + i % 2 * 2];
      const int place = place_of_sum(kColumns, line, column % 32 + lane_index() % 4 * 2);
      *reinterpret_cast<float2*>(first + place + column / 32 * 32 * sizeof(float)) = {pair[0],
                                                                                      pair[1]};
    }
  }
  ptx::fence_proxy_async_shared();
  shared.barriers().sums_written.arrive();
}

// Every product has one of these two numbers of columns.
template <typename T, int kSome, int kOthers>
__device__ __forceinline__ void multiply_all(const Plan& plan, const TiledLaunch& launch) {
  Ring ring = SharedMemory(plan).ring();
  int done = 0;
  for_each_item(plan, launch, 1, [&](const Item& item) {
    const bool is_tall = plan.rows > kBulkTileRows;
    const int panels = item.panels(), each = item.phase.product.stage_panels;
    if (kSome == kOthers || item.phase.product.columns == kSome) {
      is_tall ? multiply<T, kSome, 2>(plan, panels, each, done, ring)
              : multiply<T, kSome, 1>(plan, panels, each, done, ring);
    } else {
      is_tall ? multiply<T, kOthers, 2>(plan, panels, each, done, ring)
              : multiply<T, kOthers, 1>(plan, panels, each, done, ring);
    }
    ++done;
  });
}

// Runs the block's roles. `apply(cell, args, share, round)` takes an item's cells, whose traits are
// the type of `cell`. The products have kSome or kOthers columns.
template <typename T, typename Cell, int kSome, int kOthers, typename Args, typename Apply>
__device__ __forceinline__ void run_roles(const TwoCells<Args>& args, const Plan& plan,
                                          const TiledLaunch& launch, Apply apply) {
  if (threadIdx.x == 0) {
    const SharedMemory shared(plan);
    shared.ring().init(/*copies=*/2, kWarpgroupWarps);
    ItemBarriers& barriers = shared.barriers();
    barriers.round_begun.init(1);
    barriers.sums_written.init(kWarpgroupThreads);
    barriers.splits_stored.init(1);
    barriers.sums_read.init(kTiledCellThreads);
    barriers.cells_taken.init(kTiledCellThreads);
    ptx::fence_proxy_async_shared();
  }
  __syncthreads();
  // A block starts with 128 registers a thread.
  constexpr int kMultiplierRegisters = std::max({kSome, kOthers, kWideUnits}) + 32,
                kProducerRegisters = 32;
  constexpr int kCellRegisters = (4 * 128 - kMultiplierRegisters - kProducerRegisters) / 2;
  constexpr int kFirstProducer = (kThreads - kWarpgroupThreads) / kWarpSize;
  const int warp = warp_index();
  if (warp < kWarpgroupWarps) {
    ptx::setmaxnreg_inc<kMultiplierRegisters>();
    multiply_all<T, kSome, kOthers>(plan, launch);
  } else if (warp < kFirstProducer) {
    ptx::setmaxnreg_inc<kCellRegisters>();
    Progress progress;
    for_each_item(plan, launch, 0, [&](const Item& item) {
      const auto take = [&](auto cell, const Args& own) {
        const Share share(plan, launch, item, own.layer, progress);
        apply(cell, own, share, item.round);
        share.finish();
      };
      if (has_projection<Cell>(args.own.layer) && item.round % 2 == 0) {
        take(Projection{}, args.projection);
      } else {
        take(Cell{}, args.own);
      }
      progress.pass(item);
    });
  } else {
    ptx::setmaxnreg_dec<kProducerRegisters>();
    if (!ptx::elect_sync()) return;
    if (warp == kFirstProducer) produce_weights(plan, launch);
    if (warp == kFirstProducer + 1) produce_operands(plan, launch);
    if (warp == kFirstProducer + 2) run_herald(plan, launch);
  }
}

template <typename Kernel, typename... Arguments>
void launch(Kernel kernel, const Plan& plan, cudaStream_t stream, const Arguments&... arguments) {
  Launch(plan.blocks, kThreads, stream)
      .with_shared(plan.shared_bytes())
      .cooperatively()
      .run(kernel, arguments...);
}

}  // namespace highway_ext::rnn::cuda::tiled
