// The parts that the two block kernels share. They are for layers that one block can hold.
//
// A warp has all the weights that its group's sums need, so there are no partials, and it applies
// the cell to the sums where the mma leaves them. A thread has two units of one or two rows.
// The operand has two buffers in shared memory, so one barrier a step is enough.
#pragma once

#include "common/cuda/launch.cuh"
#include "rnn/cuda/split_weights.cuh"

namespace highway_ext::rnn::cuda::block {

inline constexpr int kMostThreads = kBlockMostGroups * kWarpSize;
inline constexpr int kUnits = 2, kMostRows = 2;

template <typename T>
class Thread {
 public:
  __device__ explicit Thread(const Plan& plan) : group(warp_index()), plan_(plan) {}

  const int group;

  __device__ int unit() const { return group * kGroupUnits + lane_index() / 4 * kUnits; }
  __device__ int row(int i) const { return blockIdx.x * plan_.rows + i * 4 + lane_index() % 4; }

  // Calls `function` with the number of each of the thread's rows.
  template <typename Function>
  __device__ __forceinline__ void for_each_row(Function function) const {
    function(0);
    if (plan_.rows == kTileRows) function(1);
  }

  __device__ std::byte* operand(int step) const {
    return shared_memory() + plan_.spilled_bytes + (step & 1) * plan_.operand_bytes;
  }

  // Writes the units of the `i`-th row into the operand's `index`-th set of 16 columns.
  __device__ void write_operand(int step, int index, int i, const Packed<T, kUnits>& values) const {
    const CellCoords<T, kUnits> coords(plan_, (lane_index() % 4 * 2 + i) * 8 + lane_index() / 4);
    coords.write_operand(operand(step), index, values);
  }

  __device__ static Vector<float, kUnits> sums_of(const float4& sums, int i) {
    return {i == 0 ? sums.x : sums.y, i == 0 ? sums.z : sums.w};
  }

 private:
  const Plan& plan_;
};

// Calls `run` with the thread and its warp's weights. The operands start as zeros, since the part
// that nobody writes is multiplied too.
template <typename T, int kHeight, typename Run>
__device__ __forceinline__ void set_up(Pass pass, const Layer& layer, const Plan& plan,
                                       const Workspace& workspace, Run run) {
  const Thread<T> thread(plan);
  for (int i = threadIdx.x; i < plan.tile_bytes / 16; i += blockDim.x) {
    reinterpret_cast<uint4*>(thread.operand(0))[i] = {};
  }
  __syncthreads();
  const WeightShare share{
      workspace, fragment_shape(pass, layer), thread.group * kHeight, 0, plan.slices, thread.group};
  with_mma_kind<T>(plan, [&](auto as_turing) {
    with_weights<T, kHeight, kBlockResidentFragments, decltype(as_turing)::value>(
        plan, share, [&](const auto& weights) { run(thread, weights); });
  });
}

template <typename Kernel, typename... Arguments>
void launch(Kernel kernel, const Plan& plan, cudaStream_t stream, const Arguments&... arguments) {
  Launch(plan.replicas, plan.groups * kWarpSize, stream)
      .with_shared(plan.shared_bytes())
      .run(kernel, arguments...);
}

}  // namespace highway_ext::rnn::cuda::block
