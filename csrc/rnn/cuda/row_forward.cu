// Forward recurrence with a block for each row. A lane has a part of every gate's sum for its unit.
#include "rnn/cuda/forward_cells.cuh"
#include "rnn/cuda/row.cuh"

namespace highway_ext::rnn::cuda {
namespace {

template <typename T, typename Cell, int kRuns>
class Product {
 public:
  static constexpr int kGates = Cell::shape().gates;

  // `weights` is [gates, padded, padded].
  __device__ Product(const T* weights, int padded) {
#pragma unroll
    for (int at = 0; at < kGates * kRuns; ++at) {
      const int gate = at / kRuns, run = at % kRuns;
      const T* line = weights + (Cell::shape().gate_of(gate) * padded + row::own_unit()) * padded;
      Packed<T, kTerms> loaded{};
      if (first_of(run) < padded)
        loaded = *reinterpret_cast<const Packed<T, kTerms>*>(line + first_of(run));
#pragma unroll
      for (int i = 0; i < kTerms; ++i) weights_[gate][run][i] = loaded[i];
    }
  }

  __device__ void add(const row::Operands<1, kRuns>& operands, int step,
                      float (&sums)[kGates]) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const auto terms = operands.template read<kTerms>(step, 0, first_of(run));
#pragma unroll
      for (int at = 0; at < kTerms * kGates; ++at) {
        sums[at % kGates] += weights_[at % kGates][run][at / kGates] * terms[at / kGates];
      }
    }
#pragma unroll
    for (int at = 0; at < 2 * kGates; ++at) {
      sums[at % kGates] += row::from_lane(sums[at % kGates], 1 << at / kGates);
    }
  }

 private:
  static constexpr int kTerms = kRowRunUnits / kRowTurns;

  __device__ static int first_of(int run) { return run * kRowRunUnits + row::own_turn() * kTerms; }

  float weights_[kGates][kRuns][kTerms];
};

template <typename T, typename Cell, int kRuns>
__global__ void __launch_bounds__(kRuns* kRowRunUnits* kRowTurns)
    rnn_row_forward(ForwardArgs args, const std::byte* weights) {
  using ThreadCells = ForwardCells<T, Cell, 1>;
  __shared__ row::Operands<1, kRuns> operands;
  const Product<T, Cell, kRuns> product(reinterpret_cast<const T*>(weights), args.layer.padded);
  const ThreadCells cells(args, row::own_unit());
  const int own = row::own_turn(), steps = args.layer.steps;
  auto state = cells.start(blockIdx.x);
  typename ThreadCells::Inputs inputs{};
  cells.load(state.sequence, own, inputs);
  operands.clear();
  if (own == 0) operands.write(0, 0, state.operand[0]);

#pragma unroll 1
  for (int first = 0; first < steps; first += kRowTurns) {
    auto activations = cells.add_bias(inputs);
    auto after_own = state;
    cells.load(state.sequence, first + kRowTurns + own, inputs);
    const int turns = min(state.sequence.length - first, kRowTurns);
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn) {
      __syncthreads();
      float sums[ThreadCells::kGates] = {};
      product.add(operands, turn, sums);
      if (turn == own) {
#pragma unroll
        for (int gate = 0; gate < ThreadCells::kGates; ++gate) activations.z[gate][0] += sums[gate];
        cells.advance(activations, state);
        operands.write(turn + 1, 0, state.operand[0]);
        after_own.c = state.c;
      }
      row::pass_on(state.c[0], turn);
      row::pass_on(state.operand.words[0], turn);
    }
    if (first + own < steps) cells.store(blockIdx.x, first + own, activations, after_own);
  }
  if (own == 0) cells.pause(blockIdx.x, state);
}

}  // namespace

void row_forward(const ForwardArgs& args, const Plan& plan, const Workspace& workspace,
                 cudaStream_t stream) {
  const auto kernel_for = [](auto element, auto cell, auto runs) {
    return rnn_row_forward<decltype(element), decltype(cell), decltype(runs)::value>;
  };
  row::launch(kernel_for, plan, stream, args, workspace.packed);
}

}  // namespace highway_ext::rnn::cuda
