// Backward recurrence with a block for each row. The operand has a block for each gate, which is
// too much for every unit's lanes to read. So the lanes of four units divide it between them, and
// each has a part of all four sums.
#include "rnn/cuda/backward_cells.cuh"
#include "rnn/cuda/row.cuh"

namespace highway_ext::rnn::cuda {
namespace {

template <typename T, typename Cell, int kRuns>
class Product {
 public:
  static constexpr int kGates = Cell::shape().gates;

  // `weights` is [gates, padded, padded]. A lane's `i`-th sum is for its own unit XOR i.
  __device__ Product(const T* weights, int padded) {
#pragma unroll
    for (int at = 0; at < kGates * kRuns * kTerms; ++at) {
      const int gate = at / kTerms / kRuns, term = first_of(at / kTerms % kRuns) + at % kTerms;
      const T* line = weights + (Cell::shape().gate_of(gate) * padded + term) * padded;
#pragma unroll
      for (int i = 0; i < kSums; ++i) {
        weights_[at][i] = term < padded ? to_acc(line[row::own_unit() ^ i]) : 0;
      }
    }
  }

  __device__ float of(const row::Operands<kGates, kRuns>& operands, int step) const {
    float sums[kSums] = {};
#pragma unroll
    for (int at = 0; at < kGates * kRuns; ++at) {
      const auto terms = operands.template read<kTerms>(step, at / kRuns, first_of(at % kRuns));
#pragma unroll
      for (int i = 0; i < kTerms * kSums; ++i) {
        sums[i % kSums] += weights_[at * kTerms + i / kSums][i % kSums] * terms[i / kSums];
      }
    }
    const float part =
        (sums[0] + row::from_lane(sums[1], kRowTurns)) +
        (row::from_lane(sums[2], 2 * kRowTurns) + row::from_lane(sums[3], 3 * kRowTurns));
    return (part + row::from_lane(part, 1)) + (row::from_lane(part, 2) + row::from_lane(part, 3));
  }

 private:
  static constexpr int kSums = 4, kLanes = kSums * kRowTurns, kTerms = kRowRunUnits / kLanes;

  __device__ static int first_of(int run) {
    return run * kRowRunUnits + threadIdx.x % kLanes * kTerms;
  }

  float weights_[kGates * kRuns * kTerms][kSums];
};

template <typename T, typename Cell, int kRuns>
__global__ void __launch_bounds__(kRuns* kRowRunUnits* kRowTurns)
    rnn_row_backward(BackwardArgs args, const std::byte* weights, float* bias_terms) {
  using ThreadCells = BackwardCells<T, Cell, 1>;
  __shared__ row::Operands<ThreadCells::kGates, kRuns> operands;
  const Product<T, Cell, kRuns> product(reinterpret_cast<const T*>(weights), args.layer.padded);
  ThreadCells cells(args, row::own_unit());
  const int own = row::own_turn(), steps = args.layer.steps;
  auto state = cells.start(blockIdx.x);
  const int last = (steps - 1) / kRowTurns * kRowTurns;
  typename ThreadCells::Inputs inputs{};
  cells.load(state.sequence, last + own, inputs);
  operands.clear();

  float sum = 0;
#pragma unroll 1
  for (int first = last; first >= 0; first -= kRowTurns) {
    const auto derivatives = cells.differentiate(inputs);
    cells.load(state.sequence, first - kRowTurns + own, inputs);
    typename ThreadCells::Gradients gradients{};
#pragma unroll 1
    for (int turn = min(state.sequence.length - first, kRowTurns) - 1; turn >= 0; --turn) {
      if (turn == own) {
        gradients = cells.backpropagate(first + own, derivatives, {sum}, state);
#pragma unroll
        for (int gate = 0; gate < ThreadCells::kGates; ++gate) {
          operands.write(turn, gate, gradients.z[gate][0]);
        }
      }
      __syncthreads();
      sum = product.of(operands, turn);
      row::pass_on(state.grad_c[0], turn);
      state.grad_h_n = {};
    }
    if (first + own < steps) cells.store(blockIdx.x, state.sequence, first + own, gradients);
  }
  if (own == 0) cells.finish(blockIdx.x, {sum}, state);
  cells.store_bias_terms(bias_terms, blockIdx.x * kRowTurns + own);
}

}  // namespace

void row_backward(const BackwardArgs& args, const Plan& plan, const Workspace& workspace,
                  float* bias_terms, cudaStream_t stream) {
  const auto kernel_for = [](auto element, auto cell, auto runs) {
    return rnn_row_backward<decltype(element), decltype(cell), decltype(runs)::value>;
  };
  row::launch(kernel_for, plan, stream, args, workspace.packed, bias_terms);
}

}  // namespace highway_ext::rnn::cuda
