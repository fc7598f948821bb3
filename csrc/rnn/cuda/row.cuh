// The parts that the two row kernels share. They are for layers so small that a step's time is all
// latency, so a block takes a single row, and multiplies in float32 without tensor cores.
//
// Each unit has kRowTurns adjacent lanes. All of them help with every product, but they take
// *turns* at the cell, a step each. So they load and store for that many steps at once, and the
// steps between touch only registers and the operand, which has two buffers in shared memory.
#pragma once

#include "common/cuda/launch.cuh"
#include "rnn/cuda/launchers.h"
#include "rnn/cuda/units.cuh"

namespace highway_ext::rnn::cuda::row {

__device__ inline int own_unit() { return threadIdx.x / kRowTurns; }
__device__ inline int own_turn() { return threadIdx.x % kRowTurns; }

// Gives each of a unit's lanes the value of the one whose turn it was.
template <typename Value>
__device__ void pass_on(Value& value, int turn) {
  value = __shfl_sync(~0u, value, turn, kRowTurns);
}

__device__ inline float from_lane(float value, int flipped) {
  return __shfl_xor_sync(~0u, value, flipped);
}

// An operand's kBlocks blocks. The units past the layer's stay zero.
template <int kBlocks, int kRuns>
struct Operands {
  alignas(16) float values[2][kBlocks][kRuns * kRowRunUnits];

  // The whole block calls this.
  __device__ void clear() {
    for (int i = threadIdx.x; i < sizeof(values) / sizeof(float); i += blockDim.x) {
      reinterpret_cast<float*>(values)[i] = 0;
    }
    __syncthreads();
  }

  template <int kCount>
  __device__ Vector<float, kCount> read(int step, int block, int unit) const {
    return *reinterpret_cast<const Vector<float, kCount>*>(&values[step & 1][block][unit]);
  }

  __device__ void write(int step, int block, float value) {
    values[step & 1][block][own_unit()] = value;
  }
};

// Launches the kernel that `kernel_for(element, cell, runs)` returns.
template <int kRuns = 1, typename KernelFor, typename Args, typename... Others>
void launch(KernelFor kernel_for, const Plan& plan, cudaStream_t stream, const Args& args,
            const Others&... others) {
  if constexpr (kRuns < kRowMostRuns) {
    if (plan.slices > kRuns) return launch<kRuns + 1>(kernel_for, plan, stream, args, others...);
  }
  dispatch_persistent_cell(args.layer, [&](auto element, auto cell) {
    if constexpr (fits_row_path(decltype(cell)::shape().gates, kRuns)) {
      Launch(plan.replicas, args.layer.padded * kRowTurns, stream)
          .run(kernel_for(element, cell, std::integral_constant<int, kRuns>{}), args, others...);
    }
  });
}

}  // namespace highway_ext::rnn::cuda::row
