// The parts that the two tiled kernels share. They are for layers whose weights no chip can hold,
// and for a proj_size. A step is a matrix product in tiles, whose epilogue is the cell.
//
// A block has three roles, which go through its items (tiled_items.cuh) each at its own pace:
//
//   two producers    stream the weights and the operand from L2 through a ring. Only the second
//                    waits for the round before, so the weights are there when the operand comes.
//   one warpgroup    multiplies them, and leaves the sums in shared memory.
//   two warpgroups   apply the cell to those, while the next item is multiplied.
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
#include "rnn/cuda/tiled_items.cuh"

namespace highway_ext::rnn::cuda::tiled {

inline constexpr int kThreads = 2 * kWarpgroupThreads + kTiledCellThreads;
inline constexpr int kUnits = kTiledCellUnits;

// Copies an item's panels, each of `rows` rows, to `offset` in the next stages.
__device__ __forceinline__ void fill_stages(Ring& ring, int offset, const std::byte* panels,
                                            int rows, int count, int stage_panels,
                                            Sharers sharers) {
  const int bytes = rows * kPanelBytes;
#pragma unroll 1
  for (; count > 0; count -= stage_panels, panels += stage_panels * bytes, ring.advance()) {
    ring.fill(offset, panels, min(count, stage_panels) * bytes, sharers);
  }
}

__device__ inline void produce_weights(const Plan& plan, const TiledLaunch& launch) {
  Ring ring = SharedMemory(plan).ring();
  for_each_item(plan, launch, 1, [&](const Item& item) {
    const TiledProduct& product = item.phase.product;
    const int64_t first = int64_t{item.column_tile} * product.panels + item.first_panel();
    fill_stages(ring, product.stage_panels * plan.rows * kPanelBytes,
                item.phase.weights + first * product.columns * kPanelBytes, product.columns,
                item.panels(), product.stage_panels, sharers_of_weights(plan));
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
    fill_stages(ring, 0, first, plan.rows, panels, item.phase.product.stage_panels,
                sharers_of_operand(plan));
  });
}

// `done` counts the items that the block has multiplied before.
template <typename T, int kColumns, int kHalves>
__device__ __forceinline__ void multiply(const Plan& plan, int panels, int stage_panels, int done,
                                         Ring& ring) {
  float sums[kHalves][kColumns / 2] = {};
  ptx::Mbarrier* finished = nullptr;
  const bool tells =
      (sharers_of_operand(plan).mask | sharers_of_weights(plan).mask) >> lane_index() & 1;
  const auto release = [&] {
    if (tells) plan.cluster_blocks() == 1 ? finished->arrive() : finished->arrive_in(lane_index());
  };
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
      if (finished != nullptr) release();
      finished = nullptr;
    } while (--panel > 0);
    finished = &ring.empty();
  }
  const SharedMemory shared(plan);
  if (done > 0) shared.sums_read().wait(done - 1);
  ptx::wgmma_wait_group<0>();
#pragma unroll
  for (auto& half : sums) ptx::fence_accumulators(half);
  release();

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
  shared.sums_written().arrive();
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

// A cell thread's share of an item: a few units, in some of the rows. All cell threads must call
// the functions that wait, and `finish`.
class Share {
 public:
  __device__ Share(const Plan& plan, const TiledLaunch& launch, const Item& item,
                   const Layer& layer, int done)
      : plan_(plan), launch_(launch), item_(item), product_(item.phase.product), done_(done) {
    const int row_threads = product_.units / kUnits, rows = product_.split_rows(plan.rows);
    top_ = item.row_tile * plan.rows;
    column_ = thread() % row_threads * kUnits;
    unit = item.column_tile * product_.units + column_;
    stride = kTiledCellThreads / row_threads;
    first_row = top_ + item.split * rows + thread() / row_threads;
    end_row =
        unit < layer.padded ? min(top_ + min((item.split + 1) * rows, plan.rows), layer.batch) : 0;
    term_row = (item.row_tile * product_.splits + item.split) * stride + thread() / row_threads;
  }

  int unit;
  int first_row, end_row, stride;  // in the batch
  int term_row;                    // among the bias terms

  // Calls `take(row, load(row))` for each row, with each load a row ahead if kLoadsAhead.
  // The rows have sums for kBlocks blocks.
  template <int kBlocks, bool kLoadsAhead, typename Load, typename Take>
  __device__ __forceinline__ void for_each_row(Load load, Take take) const {
    await_round();
    decltype(load(0)) next{};
    if (first_row < end_row) next = load(first_row);
    await_sums<kBlocks>();
#pragma unroll 1
    for (int row = first_row; row < end_row; row += stride) {
      const auto loaded = next;
      if (kLoadsAhead && row + stride < end_row) next = load(row + stride);
      take(row, loaded);
      if (!kLoadsAhead && row + stride < end_row) next = load(row + stride);
    }
  }

  // Adds the sums of a row's first kBlocks blocks.
  template <int kBlocks>
  __device__ __forceinline__ void add_sums(int row, Vector<float, kUnits>* totals) const {
    const std::byte* sums =
        SharedMemory(plan_).sums() + place_of(row) - item_.split * share_bytes();
#pragma unroll(kBlocks == 1 ? 2 : 1)
    for (int split = 0; split < product_.splits; ++split, sums += share_bytes()) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const auto terms =
            *reinterpret_cast<const Vector<float, kUnits>*>(sums + block * kBlockBytes);
#pragma unroll
        for (int i = 0; i < kUnits; ++i) totals[block][i] += terms[i];
      }
    }
  }

  // Returns a row's place in the operand of this round, or of the next, for a given first unit.
  template <typename T>
  __device__ Packed<T, kUnits>* operand(bool of_next, int row, int column) const {
    const TiledPhase& phase = launch_.phases[(item_.round + (of_next ? 1 : 0)) % 2];
    return reinterpret_cast<Packed<T, kUnits>*>(
        operand_of(plan_, phase, item_.row_tile) +
        place_in_panels(plan_.rows, row - top_, column * sizeof(T)));
  }

  __device__ void finish() const {
    if (item_.round > 0) SharedMemory(plan_).sums_read().arrive();
    synchronize();
    if (thread() == 0) ptx::red_release_add_one(row_counter());
  }

 private:
  static constexpr int kBlockBytes = kNarrowUnits * sizeof(float);

  __device__ static int thread() { return threadIdx.x - kWarpgroupThreads; }
  __device__ static void synchronize() {
    __syncwarp();
    ptx::bar_sync(1, kTiledCellThreads);
  }

  __device__ uint32_t* row_counter() const {
    return counter_at(launch_.row_counters, item_.row_tile);
  }
  __device__ int sums_bytes() const { return plan_.rows * product_.columns * sizeof(float); }
  __device__ int share_bytes() const {
    return product_.split_rows(plan_.rows) * product_.columns * sizeof(float);
  }
  __device__ int place_of(int row) const {
    return place_of_sum(product_.columns, row - top_, column_);
  }
  __device__ std::byte* partial(int split) const {
    return item_.phase.partials + (int64_t{item_.tile()} * product_.splits + split) * sums_bytes();
  }

  __device__ void await_round() const {
    if (thread() == 0) await_count(row_counter(), item_.earlier, 0);
    synchronize();
  }

  template <int kBlocks>
  __device__ void await_sums() const {
    if (item_.round == 0) return;
    const SharedMemory shared(plan_);
    shared.sums_written().wait(done_);
    if (product_.splits == 1) return;
    if (thread() == 0) {
      uint32_t* stored = counter_at(item_.phase.tile_counters, item_.tile());
      ptx::cp_async_bulk_and_wait(partial(item_.split), ptx::cvta_to_shared(shared.sums()),
                                  sums_bytes());
      ptx::fence_proxy_async_global();
      ptx::red_release_add_one(stored);
      await_count(stored, (item_.round + 1U) / 2 * product_.splits, product_.splits);
    }
    synchronize();
    gather<kBlocks>();
  }

  // The other splits' sums for the thread's rows take the place of this split's for their rows. All
  // are on their way at once, and the thread reads only what it has copied itself.
  template <int kBlocks>
  __device__ void gather() const {
#pragma unroll 1
    for (int row = first_row; row < end_row; row += stride) {
      std::byte* to = SharedMemory(plan_).sums() + place_of(row) - item_.split * share_bytes();
      const std::byte* from = partial(0) + place_of(row);
#pragma unroll 1
      for (int split = 0; split < product_.splits;
           ++split, to += share_bytes(), from += sums_bytes()) {
        if (split == item_.split) continue;
#pragma unroll
        for (int byte = 0; byte < kBlocks * kBlockBytes; byte += kBlockBytes) {
          ptx::cp_async(reinterpret_cast<uint4*>(to + byte),
                        reinterpret_cast<const uint4*>(from + byte));
        }
      }
    }
    ptx::cp_async_wait_all();
  }

  const Plan& plan_;
  const TiledLaunch& launch_;
  const Item& item_;
  const TiledProduct& product_;
  const int done_;
  int top_, column_;
};

// Runs the block's roles. `apply(cell, args, share, round)` takes an item's cells, whose traits are
// the type of `cell`. The products have kSome or kOthers columns.
template <typename T, typename Cell, int kSome, int kOthers, typename Args, typename Apply>
__device__ __forceinline__ void run_roles(const TwoCells<Args>& args, const Plan& plan,
                                          const TiledLaunch& launch, Apply apply) {
  if (threadIdx.x == 0) {
    const SharedMemory shared(plan);
    shared.ring().init(/*copies=*/2, (plan.across + plan.down - 1) * kWarpgroupWarps);
    shared.sums_written().init(kWarpgroupThreads);
    shared.sums_read().init(kTiledCellThreads);
    ptx::fence_proxy_async_shared();
  }
  // A block must not use another's barriers before they are ready, or after that one has ended.
  const auto meet_cluster = [&] {
    if (plan.cluster_blocks() > 1) ptx::barrier_cluster_sync();
  };
  __syncthreads();
  meet_cluster();
  // A block starts with 128 registers a thread.
  constexpr int kMultiplierRegisters = std::max({kSome, kOthers, kWideUnits}) + 32,
                kProducerRegisters = 32;
  constexpr int kCellRegisters = (4 * 128 - kMultiplierRegisters - kProducerRegisters) / 2;
  constexpr int kFirstProducer = (kThreads - kWarpgroupThreads) / kWarpSize;
  const int warp = warp_index();
  if (warp < kWarpgroupWarps) {
    ptx::setmaxnreg_inc<kMultiplierRegisters>();
    multiply_all<T, kSome, kOthers>(plan, launch);
    meet_cluster();
  } else if (warp < kFirstProducer) {
    ptx::setmaxnreg_inc<kCellRegisters>();
    int done = 0;
    for_each_item(plan, launch, 0, [&](const Item& item) {
      const auto take = [&](auto cell, const Args& own) {
        const Share share(plan, launch, item, own.layer, done);
        apply(cell, own, share, item.round);
        share.finish();
      };
      if (has_projection<Cell>(args.own.layer) && item.round % 2 == 0) {
        take(Projection{}, args.projection);
      } else {
        take(Cell{}, args.own);
      }
      done += item.round > 0 ? 1 : 0;
    });
    meet_cluster();
  } else {
    ptx::setmaxnreg_dec<kProducerRegisters>();
    if (warp < kFirstProducer + 2 && ptx::elect_sync()) {
      warp == kFirstProducer ? produce_weights(plan, launch) : produce_operands(plan, launch);
    }
    __syncwarp();
    meet_cluster();
  }
}

template <typename Kernel, typename... Arguments>
void launch(Kernel kernel, const Plan& plan, cudaStream_t stream, const Arguments&... arguments) {
  Launch launch(plan.blocks, kThreads, stream);
  if (plan.cluster_blocks() > 1) launch.in_clusters_of(plan.cluster_blocks());
  launch.with_shared(plan.shared_bytes()).cooperatively().run(kernel, arguments...);
}

}  // namespace highway_ext::rnn::cuda::tiled
