// Forward recurrence for layers that one block holds. A warp has every gate of its group.
#include "rnn/cuda/block.cuh"
#include "rnn/cuda/forward_cells.cuh"

namespace highway_ext::rnn::cuda {
namespace {

template <typename T, typename Cell, typename AnyWeights>
__device__ __forceinline__ void recur(const ForwardArgs& args, const block::Thread<T>& thread,
                                      const AnyWeights& weights) {
  using ThreadCells = ForwardCells<T, Cell, block::kUnits>;
  const ThreadCells cells(args, thread.unit());
  typename ThreadCells::State state[block::kMostRows]{};
  typename ThreadCells::Inputs inputs[block::kMostRows]{};
  thread.for_each_row([&](int i) {
    state[i] = cells.start(thread.row(i));
    cells.load(state[i].sequence, 0, inputs[i]);
    thread.write_operand(0, thread.group, i, state[i].operand);
  });
#pragma unroll 1
  for (int step = 0; step < args.layer.steps; ++step) {
    float4 sums[ThreadCells::kGates];
    typename ThreadCells::Inputs current[block::kMostRows];
    thread.for_each_row([&](int i) {
      current[i] = inputs[i];
      cells.load(state[i].sequence, step + 1, inputs[i]);
      cells.prefetch(state[i].sequence, step + 1 + kPrefetchSteps);
    });
    __syncthreads();
    multiply_by(weights, thread.operand(step), sums);
    thread.for_each_row([&](int i) {
      auto activations = cells.add_bias(current[i]);
#pragma unroll
      for (int at = 0; at < ThreadCells::kGates * block::kUnits; ++at) {
        activations.z[at / block::kUnits][at % block::kUnits] +=
            thread.sums_of(sums[at / block::kUnits], i)[at % block::kUnits];
      }
      cells.advance(activations, state[i]);
      thread.write_operand(step + 1, thread.group, i, state[i].operand);
      cells.store(thread.row(i), step, activations, state[i]);
    });
  }
  thread.for_each_row([&](int i) { cells.pause(thread.row(i), state[i]); });
}

template <typename T, typename Cell>
__global__ void __launch_bounds__(block::kMostThreads, 1)
    rnn_block_forward(ForwardArgs args, Plan plan, Workspace workspace) {
  if constexpr (kHasMma<T>) {
    block::set_up<T, Cell::shape().gates>(
        Pass::kForward, args.layer, plan, workspace,
        [&](const auto& thread, const auto& weights) { recur<T, Cell>(args, thread, weights); });
  }
}

}  // namespace

void block_forward(const ForwardArgs& args, const Plan& plan, const Workspace& workspace,
                   cudaStream_t stream) {
  dispatch_persistent_cell(args.layer, [&](auto element, auto cell) {
    block::launch(rnn_block_forward<decltype(element), decltype(cell)>, plan, stream, args, plan,
                  workspace);
  });
}

}  // namespace highway_ext::rnn::cuda
