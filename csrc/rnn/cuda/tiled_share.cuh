// A cell thread's share of an item on the tiled path: a few units, in some of the rows.
#pragma once

#include "rnn/cuda/tiled_items.cuh"

namespace highway_ext::rnn::cuda::tiled {

inline constexpr int kUnits = kTiledCellUnits;

class Share {
 public:
  __device__ Share(const Plan& plan, const TiledLaunch& launch, const Item& item,
                   const Layer& layer, Progress progress)
      : plan_(plan),
        launch_(launch),
        item_(item),
        product_(item.phase.product),
        progress_(progress) {
    const bool is_narrow = product_.units == kNarrowUnits;
    const uint32_t own = (threadIdx.x - kWarpgroupThreads) * kUnits;
    const int line = is_narrow ? own / kNarrowUnits : own / kWideUnits, rows = product_.split_rows;
    top_ = item.row_tile * plan.rows;
    column_ = own - line * product_.units;
    unit = item.column_tile * product_.units + column_;
    stride = product_.cell_rows();
    first_row = top_ + item.split * rows + line;
    end_row =
        unit < layer.padded ? min(top_ + min((item.split + 1) * rows, plan.rows), layer.batch) : 0;
    term_row = (item.row_tile * product_.splits + item.split) * stride + line;
  }

  int unit;
  int first_row, end_row, stride;  // in the batch
  int term_row;                    // among the bias terms

  // Calls `take(row, load(row))` for each row, with each load a row ahead if kLoadsAhead.
  // The rows have sums for kBlocks blocks.
  template <int kBlocks, bool kLoadsAhead, typename Load, typename Take>
  __device__ __forceinline__ void for_each_row(Load load, Take take) const {
    barriers().round_begun.wait(progress_.items);
    decltype(load(0)) next{};
    if (first_row < end_row) next = load(first_row);
    if (item_.round > 0) {
      barriers().splits_stored.wait(progress_.products);
      barriers().sums_written.wait(progress_.products);
      if (product_.splits > 1) gather<kBlocks>();
    }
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
    const std::byte* sums = first_sums(row);
#pragma unroll(kBlocks == 1 ? 2 : 1)
    for (int split = 0; split < product_.splits; ++split, sums += share_bytes(item_)) {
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
    const TiledPhase& phase = launch_.phases[(item_.round + (of_next ? 1 : 0)) & 1];
    return reinterpret_cast<Packed<T, kUnits>*>(
        operand_of(plan_, phase, item_.row_tile) +
        place_in_panels(plan_.rows, row - top_, column * sizeof(T)));
  }

  // Every cell thread must call this. No thread may run a whole item ahead of the herald.
  __device__ void finish() const {
    if (item_.round == 0) barriers().round_begun.wait(progress_.items);
    barriers().cells_taken.arrive();
    if (item_.round > 0) barriers().sums_read.arrive();
  }

 private:
  static constexpr int kBlockBytes = kNarrowUnits * sizeof(float);

  __device__ ItemBarriers& barriers() const { return SharedMemory(plan_).barriers(); }
  __device__ int place_of(int row) const {
    return place_of_sum(product_.columns, row - top_, column_);
  }
  __device__ std::byte* first_sums(int row) const {
    return SharedMemory(plan_).sums() + place_of(row) - item_.split * share_bytes(item_);
  }

  // The other splits' sums for the thread's rows take the place of this split's for their rows. All
  // are on their way at once, and the thread reads only what it has copied itself.
  template <int kBlocks>
  __device__ void gather() const {
    const std::byte* partials = partial_of(plan_, item_, 0);
#pragma unroll 1
    for (int row = first_row; row < end_row; row += stride) {
      std::byte* to = first_sums(row);
      const std::byte* from = partials + place_of(row);
#pragma unroll(kBlocks == 1 ? 2 : 1)
      for (int split = 0; split < product_.splits; ++split) {
#pragma unroll
        for (int byte = 0; byte < kBlocks * kBlockBytes && split != item_.split;
             byte += kBlockBytes) {
          ptx::cp_async(reinterpret_cast<uint4*>(to + byte),
                        reinterpret_cast<const uint4*>(from + byte));
        }
        to += share_bytes(item_), from += sums_bytes(plan_, item_);
      }
    }
    ptx::cp_async_wait_all();
  }

  const Plan& plan_;
  const TiledLaunch& launch_;
  const Item& item_;
  const TiledProduct& product_;
  const Progress progress_;
  int top_, column_;
};

}  // namespace highway_ext::rnn::cuda::tiled
