// The parts that the two bulk kernels share. They are for batches so large that a step's time is
// set by its matrix product, and not by the exchange between blocks.
//
// A block keeps its weights in shared memory, and multiplies with wgmma. Each of its two consumer
// warpgroups owns one group of one tile of 64 rows, and applies the cell to sums that never leave
// its registers.
//
// A tile's producer waits until the operand is complete in global memory. It then streams the
// operand through a ring buffer in shared memory, so the product can start when the first stage is
// in.
#pragma once

#include "common/cuda/launch.cuh"
#include "rnn/cuda/exchange.cuh"
#include "rnn/cuda/panels.cuh"
#include "rnn/cuda/weights.cuh"

namespace highway_ext::rnn::cuda::bulk {

// setmaxnreg works on whole warpgroups, so the producers have one too, although it is mostly idle.
inline constexpr int kThreads = (kConsumers + 1) * kWarpgroupThreads;
inline constexpr int kConsumerRegisters = 232, kProducerRegisters = 40;

// A thread owns kUnits adjacent units in each of kRows rows.
inline constexpr int kUnits = 4, kRows = 2;
// The number of sums that a thread holds for each 16 columns of a product.
inline constexpr int kFragmentSums = kUnits * kRows;

__device__ constexpr int sum_index(int fragment_row, int row, int unit) {
  return fragment_row * kFragmentSums + unit / 2 * 4 + row * 2 + unit % 2;
}

__device__ inline Ring ring_of(const Plan& plan, int tile) {
  return {shared_memory() + plan.spilled_bytes + tile * plan.stages * kStageBytes,
          shared_memory() + plan.shared_bytes() - (tile + 1) * kBarrierBytes, plan.stages,
          kStageBytes};
}

// A consumer warpgroup, whose weights are kHeight fragments high.
template <typename T, int kHeight>
class Warpgroup {
 public:
  using Sums = float[kHeight * kFragmentSums];

  const int warp, tile;
  const int group;  // among the block's

  __device__ Warpgroup(const Plan& plan, int block_warp)
      : warp(block_warp % kWarpgroupWarps),
        tile(block_warp / kWarpgroupWarps / plan.groups),
        group(block_warp / kWarpgroupWarps % plan.groups),
        plan_(plan),
        ring_(ring_of(plan, tile)),
        weights_{(ptx::cvta_to_shared(shared_memory()) +
                  group * kHeight * plan.slices * kFragmentBytes) /
                 16} {}

  __device__ static int unit() { return lane_index() % 4 * kUnits; }
  __device__ int row(int i) const { return warp * 16 + i * 8 + lane_index() / 4; }

  // Writes the thread's units of its `i`-th row into the operand's `index`-th set of 16 columns.
  __device__ void write_operand(std::byte* operand, int index, int i,
                                const Packed<T, kUnits>& values) const {
    const int byte = (index * kGroupUnits + unit()) * sizeof(T);
    *reinterpret_cast<Packed<T, kUnits>*>(operand + place_in_panels(kBulkTileRows, row(i), byte)) =
        to_tf32(values);
  }

  // Returns whether this thread prefetches the next token of its `i`-th row into L2. DRAM is much
  // faster for a whole token than for each group's 32 bytes of it, so the groups divide the rows.
  __device__ bool prefetches_row(int i, int replica_group) const {
    return lane_index() % 4 == 0 && row(i) % (plan_.blocks * plan_.groups) == replica_group;
  }

  // Multiplies the next operand that the producer loads.
  __device__ __forceinline__ void multiply(Sums& sums) {
    ptx::Mbarrier* finished = nullptr;
    ptx::fence_accumulators(sums);
#pragma unroll 1
    for (int first = 0; first < plan_.slices; first += kStageSlices, ring_.advance()) {
      const Panel operand{ring_.address() / 16};
      const Panel weights = weights_ + first * kHeight * kFragmentBytes;
      ring_.full().wait(ring_.phase());
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < kStageSlices; ++i) {
        ptx::wgmma_float<T>(sums, operand + i * kSliceBytes, weights + i * kSliceBytes, first + i);
      }
      ptx::wgmma_commit_group();
      ptx::wgmma_wait_group<1>();
      if (first > 0 && lane_index() == 0) finished->arrive();
      finished = &ring_.empty();
    }
    ptx::wgmma_wait_group<0>();
    ptx::fence_accumulators(sums);
    if (lane_index() == 0) finished->arrive();
  }

 private:
  const Plan& plan_;
  Ring ring_;
  Panel weights_;
};

// Initialises the barriers and loads the block's weights. The whole block calls this. `find(group,
// fragment_row, slice)` returns a fragment's row and slice in the workspace. A fragment outside
// `shape` is zeros.
template <int kHeight, typename Find>
__device__ void set_up(const Plan& plan, const Workspace& workspace, FragmentShape shape,
                       Find find) {
  if (threadIdx.x < plan.tiles) ring_of(plan, threadIdx.x).init(1, plan.groups * kWarpgroupWarps);
  const auto* fragments = reinterpret_cast<const uint4*>(workspace.packed) + lane_index();
  for (int i = warp_index(); i < plan.groups * plan.slices; i += kThreads / kWarpSize) {
#pragma unroll
    for (int fragment_row = 0; fragment_row < kHeight; ++fragment_row) {
      const auto [down, along] = find(i / plan.slices, fragment_row, i % plan.slices);
      const int place = place_in_panels(kHeight * kGroupUnits,
                                        fragment_row * kGroupUnits + lane_index() % kGroupUnits,
                                        i * kSliceBytes + lane_index() / kGroupUnits * 16);
      *reinterpret_cast<uint4*>(shared_memory() + place) =
          down < shape.height && along < shape.slices
              ? fragments[(down * shape.slices + along) * kWarpSize]
              : uint4{};
    }
  }
  ptx::fence_proxy_async_shared();
  __syncthreads();
}

__device__ inline void produce(const Plan& plan, const Workspace& workspace, int tile, int slot,
                               int total_steps) {
  const auto exchange = Exchange::for_operands(plan, workspace);
  Ring ring = ring_of(plan, tile);
  for (int steps_done = 0; steps_done < total_steps; ++steps_done) {
    const int buffer = exchange.buffer_of(tile, slot, steps_done);
    exchange.wait_for_senders(buffer, steps_done);
    ptx::fence_proxy_async_global();
    for (int done = 0; done < plan.operand_exchange.bytes; done += kStageBytes, ring.advance()) {
      ring.fill(0, exchange.contents(buffer) + done, kStageBytes);
    }
  }
}

// Runs the block's two roles. The producers read the exchange's slot `slot`, and `run_consumer` is
// given the warp's index.
template <typename RunConsumer>
__device__ __forceinline__ void run_roles(const Layer& layer, const Plan& plan,
                                          const Workspace& workspace, int slot,
                                          RunConsumer run_consumer) {
  const int warp = warp_index();
  if (warp < kConsumers * kWarpgroupWarps) {
    ptx::setmaxnreg_inc<kConsumerRegisters>();
    if (warp < plan.groups * plan.tiles * kWarpgroupWarps) run_consumer(warp);
  } else {
    ptx::setmaxnreg_dec<kProducerRegisters>();
    const int tile = warp - kConsumers * kWarpgroupWarps;
    if (tile < plan.tiles && ptx::elect_sync()) {
      produce(plan, workspace, tile, slot, plan.rounds * layer.steps);
    }
  }
}

template <typename Kernel, typename... Arguments>
void launch(Kernel kernel, const Plan& plan, cudaStream_t stream, const Arguments&... arguments) {
  Launch(dim3(plan.blocks, plan.replicas), kThreads, stream)
      .with_shared(plan.shared_bytes())
      .cooperatively()
      .run(kernel, arguments...);
}

}  // namespace highway_ext::rnn::cuda::bulk
