// Backward recurrence for layers that one block holds. A warp reads every group's gate gradients.
#include "rnn/cuda/backward_cells.cuh"
#include "rnn/cuda/block.cuh"

namespace highway_ext::rnn::cuda {
namespace {

template <typename T, typename Cell, typename AnyWeights>
__device__ __forceinline__ void recur(const BackwardArgs& args, float* bias_terms,
                                      const block::Thread<T>& thread, const AnyWeights& weights) {
  using ThreadCells = BackwardCells<T, Cell, block::kUnits>;
  ThreadCells cells(args, thread.unit());
  typename ThreadCells::State state[block::kMostRows]{};
  typename ThreadCells::Inputs inputs[block::kMostRows]{};
  thread.for_each_row([&](int i) {
    state[i] = cells.start(thread.row(i));
    cells.load(state[i].sequence, args.layer.steps - 1, inputs[i]);
  });
  float4 sums[1] = {};
#pragma unroll 1
  for (int step = args.layer.steps - 1; step >= 0; --step) {
    thread.for_each_row([&](int i) {
      const auto derivatives = cells.differentiate(inputs[i]);
      cells.load(state[i].sequence, step - 1, inputs[i]);
      cells.prefetch(state[i].sequence, step - 1 - kPrefetchSteps);
      const auto gradients =
          cells.backpropagate(step, derivatives, thread.sums_of(sums[0], i), state[i]);
#pragma unroll
      for (int gate = 0; gate < ThreadCells::kGates; ++gate) {
        thread.write_operand(step, thread.group * ThreadCells::kGates + gate, i, gradients.z[gate]);
      }
      cells.store(thread.row(i), state[i].sequence, step, gradients);
    });
    __syncthreads();
    multiply_by(weights, thread.operand(step), sums);
  }
  thread.for_each_row(
      [&](int i) { cells.finish(thread.row(i), thread.sums_of(sums[0], i), state[i]); });
  cells.store_bias_terms(bias_terms, blockIdx.x * kTileRows / 2 + lane_index() % 4);
}

template <typename T, typename Cell>
__global__ void __launch_bounds__(block::kMostThreads, 1)
    rnn_block_backward(BackwardArgs args, Plan plan, Workspace workspace, float* bias_terms) {
  if constexpr (kHasMma<T>) {
    block::set_up<T, 1>(Pass::kBackward, args.layer, plan, workspace,
                        [&](const auto& thread, const auto& weights) {
                          recur<T, Cell>(args, bias_terms, thread, weights);
                        });
  }
}

}  // namespace

void block_backward(const BackwardArgs& args, const Plan& plan, const Workspace& workspace,
                    float* bias_terms, cudaStream_t stream) {
  dispatch_persistent_cell(args.layer, [&](auto element, auto cell) {
    block::launch(rnn_block_backward<decltype(element), decltype(cell)>, plan, stream, args, plan,
                  workspace, bias_terms);
  });
}

}  // namespace highway_ext::rnn::cuda
