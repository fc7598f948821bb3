// A tile's shared memory, and where each thread finds its values in it.
//
// An operand is [slices, kTileRows, kSliceBytes]. Each lane of an MMA warp takes the 8 bytes at 8 *
// lane of a slice as its share of the mma's B matrix. That permutes the summed dimension, which is
// harmless because the weights' fragments are permuted in the same way.
//
// A partial is one mma's result, with a float4 for each pair of units and pair of rows. It is
// swizzled so that neither the MMA warp's stores nor the cell threads' loads have bank conflicts.
#pragma once

#include "common/cuda/ptx.cuh"
#include "rnn/cuda/plan.h"

namespace highway_ext::rnn::cuda {

__device__ inline int lane_index() { return threadIdx.x % kWarpSize; }

// The shuffle shows the compiler that the whole warp takes the same branches.
__device__ inline int warp_index() { return __shfl_sync(~0u, threadIdx.x / kWarpSize, 0); }

// Every thread arrives for itself. One lane could arrive for its warp, but that is no faster, and
// racecheck cannot follow it. Data from other blocks of a cluster has two buffers, and so two
// barriers, since those blocks may be a step ahead.
struct Barriers {
  ptx::Mbarrier operand_ready[2];
  ptx::Mbarrier multiplied;  // this block's MMA warps have finished with the operand
  ptx::Mbarrier partials_ready[2];
};
static_assert(sizeof(Barriers) <= kBarrierBytes);

__device__ inline std::byte* shared_memory() {
  extern __shared__ __align__(128) std::byte memory[];
  return memory;
}

// One tile at one step. Both roles take every tile through a step before they start the next step.
struct TileStep {
  int steps_done = 0;
  int tile = 0;

  __device__ TileStep next(const Plan& plan) const {
    return tile + 1 < plan.tiles ? TileStep{steps_done, tile + 1} : TileStep{steps_done + 1, 0};
  }

  // The buffer and the barrier phase to use, for data that is double-buffered.
  __device__ int buffer() const { return steps_done & 1; }
  __device__ int phase() const { return steps_done >> 1; }
};

template <int kOperands, int kPartialSets>
class Tile {
 public:
  __device__ Tile(const Plan& plan, int index)
      : plan_(plan), base_(shared_memory() + plan.spilled_bytes + index * plan.tile_bytes) {}

  __device__ Barriers& barriers() const { return *reinterpret_cast<Barriers*>(base_); }

  __device__ std::byte* operand(int buffer = 0) const {
    return base_ + kBarrierBytes + buffer * plan_.operand_bytes;
  }

  __device__ std::byte* partials(int buffer = 0) const {
    return operand(kOperands) + buffer * plan_.partial_bytes;
  }

  // Returns a cell thread's own state, in the cluster kernels.
  template <typename State>
  __device__ State& state(int thread) const {
    static_assert(sizeof(State) <= kStateBytes);
    return *reinterpret_cast<State*>(partials(kPartialSets) + thread * kStateBytes);
  }

  // The whole block calls this, and synchronises afterwards. The buffers are zeroed because their
  // sizes are rounded up, and the part that nobody writes is summed too.
  __device__ static void init_all(const Plan& plan, int operand_warps) {
    if (threadIdx.x < plan.tiles) {
      Barriers& barriers = Tile(plan, threadIdx.x).barriers();
      barriers.multiplied.init(plan.mma_warps * kWarpSize);
      for (int buffer = 0; buffer < 2; ++buffer) {
        barriers.operand_ready[buffer].init(operand_warps * kWarpSize);
        barriers.partials_ready[buffer].init(1);
      }
    }
    for (int index = 0; index < plan.tiles; ++index) {
      uint4* buffers = reinterpret_cast<uint4*>(Tile(plan, index).operand());
      for (int i = threadIdx.x; i < (plan.tile_bytes - kBarrierBytes) / 16; i += kBlockThreads) {
        buffers[i] = {};
      }
    }
  }

 private:
  const Plan& plan_;
  std::byte* base_;
};

__device__ inline int partial_offset(int unit_pair, int row_pair) {
  return (row_pair * 8 + (unit_pair ^ (2 * row_pair + row_pair % 2))) * sizeof(float4);
}

// These two give the offset and the order in which an MMA warp's lane stores its sums in a partial.
__device__ inline int partial_offset_of_lane() {
  return partial_offset(lane_index() / 4, lane_index() % 4);
}

__device__ inline uint4 as_partial(const float4& sums) {
  return {__float_as_uint(sums.x), __float_as_uint(sums.z), __float_as_uint(sums.y),
          __float_as_uint(sums.w)};
}

// Other types than float pass through.
template <typename T, int kUnits>
__device__ Packed<T, kUnits> to_tf32(Packed<T, kUnits> values) {
  if constexpr (std::is_same_v<T, float>) {
#pragma unroll
    for (int i = 0; i < kUnits; ++i) values.words[i] = ptx::cvt_rna_tf32(values.words[i]);
  }
  return values;
}

// A cell thread's coordinates in a tile, when each thread has kUnits units of one row.
template <typename T, int kUnits>
struct CellCoords {
  static constexpr int kRowThreads = kGroupUnits / kUnits;

  int group;  // among the block's
  int row;
  int unit;  // within the group
  const Plan& plan;

  __device__ CellCoords(const Plan& plan, unsigned thread)
      : group(thread / (kRowThreads * kTileRows)),
        row(thread / kRowThreads % kTileRows),
        unit(thread % kRowThreads * kUnits),
        plan(plan) {}

  // Returns the offset of the thread's units in the operand's `index`-th set of 16 columns.
  __device__ int operand_offset(int index) const {
    const unsigned bytes = unit * sizeof(T);
    return (index * slices_per_group(sizeof(T)) + bytes / kSliceBytes) * kOperandSliceBytes +
           row * kSliceBytes + bytes % kSliceBytes;
  }

  __device__ Packed<T, kUnits> rounded(const Packed<T, kUnits>& values) const {
    return sizeof(T) == 4 && !plan.is_split ? to_tf32(values) : values;
  }

  __device__ void write_operand(std::byte* operand, int index,
                                const Packed<T, kUnits>& values) const {
    *reinterpret_cast<Packed<T, kUnits>*>(operand + operand_offset(index)) = rounded(values);
  }

  // Adds `count` sets of kSums adjacent partials, `stride` partials apart, in a fixed order.
  // `count` is a positive multiple of kAtOnce, the number of sets that are loaded together.
  template <int kSums, int kAtOnce>
  __device__ void add_partials(Vector<float, kUnits>* sums, const std::byte* partials, int count,
                               int stride) const {
    const std::byte* const end = partials + count * stride * kPartialBytes;
#pragma unroll 1
    do {
#pragma unroll
      for (int set = 0; set < kAtOnce; ++set, partials += stride * kPartialBytes) {
#pragma unroll
        for (int i = 0; i < kSums * kUnits / 2; ++i) {
          const int sum = i / (kUnits / 2), pair = i % (kUnits / 2);
          const float2 term = *reinterpret_cast<const float2*>(
              partials + sum * kPartialBytes + partial_offset(unit / 2 + pair, row / 2) +
              row % 2 * sizeof(float2));
          sums[sum][2 * pair] += term.x;
          sums[sum][2 * pair + 1] += term.y;
        }
      }
    } while (partials != end);
  }
};

}  // namespace highway_ext::rnn::cuda
