// The cell kernels of the stepwise path, which runs on any card, at any size and in any dtype.
//
// The host multiplies with cuBLAS between two launches, so n steps take n + 1 launches. A thread
// owns two units of one row, and keeps their state in global memory from one launch to the next.
#include "common/cuda/launch.cuh"
#include "rnn/cuda/backward_cells.cuh"
#include "rnn/cuda/forward_cells.cuh"
#include "rnn/cuda/launchers.h"

namespace highway_ext::rnn::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kUnits = 2;

HIGHWAY_INLINE int64_t thread_count(const Layer& layer) {
  return static_cast<int64_t>(layer.batch) * (layer.padded / kUnits);
}

struct ThreadCoords {
  int64_t thread;
  int row;
  int unit;

  __device__ explicit ThreadCoords(const Layer& layer)
      : thread(static_cast<int64_t>(blockIdx.x) * kThreads + threadIdx.x),
        row(thread / (layer.padded / kUnits)),
        unit(thread % (layer.padded / kUnits) * kUnits) {}
};

template <typename T, bool kHighway>
__global__ void __launch_bounds__(kThreads)
    lstm_forward_step(ForwardArgs args, StepBuffers buffers, int steps_done) {
  using Cells = ForwardCells<T, kHighway, kUnits>;
  const ThreadCoords coords(args.layer);
  ptx::griddepcontrol_launch_and_wait();
  if (coords.thread >= thread_count(args.layer)) return;
  const PaddedBuffer<AccType<T>, kUnits> products(buffers.sums, args.layer, Cells::kGates,
                                                  coords.unit);
  const PaddedBuffer<T, kUnits> operand(buffers.operand, args.layer, 1, coords.unit);
  const Cells cells(args, coords.unit);
  auto& saved_state = static_cast<typename Cells::State*>(buffers.state)[coords.thread];

  auto state = steps_done == 0 ? cells.start(coords.row) : saved_state;
  if (steps_done > 0) {
    typename Cells::Inputs inputs{};
    cells.load(args.layer.sequence_of(coords.row), steps_done - 1, inputs);
    auto activations = cells.add_bias(inputs);
#pragma unroll
    for (int gate = 0; gate < Cells::kGates; ++gate) {
      const auto sums = products.at(coords.row, gate);
#pragma unroll
      for (int i = 0; i < kUnits; ++i) activations.z[gate][i] += sums[i];
    }
    cells.advance(activations, state);
    cells.store(coords.row, steps_done - 1, activations, state);
  }
  saved_state = state;
  operand.at(coords.row) = state.operand;
}

template <typename T, bool kHighway>
__global__ void __launch_bounds__(kThreads)
    lstm_backward_step(BackwardArgs args, StepBuffers buffers, int steps_done) {
  using Cells = BackwardCells<T, kHighway, kUnits>;
  using Values = typename Cells::Values;
  const ThreadCoords coords(args.layer);
  ptx::griddepcontrol_launch_and_wait();
  if (coords.thread >= thread_count(args.layer)) return;
  const PaddedBuffer<AccType<T>, kUnits> products(buffers.sums, args.layer, 1, coords.unit);
  const PaddedBuffer<T, kUnits> operand(buffers.operand, args.layer, Cells::kGates, coords.unit);
  Cells cells(args, coords.unit);
  auto& saved_state = static_cast<typename Cells::State*>(buffers.state)[coords.thread];

  auto state = steps_done == 0 ? cells.start(coords.row) : saved_state;
  const Values sums = steps_done == 0 ? Values{} : products.template at<Values>(coords.row);
  const int step = args.layer.steps - 1 - steps_done;
  if (step < 0) return cells.finish(coords.row, sums, state);

  typename Cells::Inputs inputs{};
  cells.load(args.layer.sequence_of(coords.row), step, inputs);
  const auto gradients = cells.backpropagate(step, cells.differentiate(inputs), sums, state);
  cells.store(coords.row, state.sequence, step, gradients);
  saved_state = state;
#pragma unroll
  for (int gate = 0; gate < Cells::kGates; ++gate) {
    operand.at(coords.row, gate) = gradients.z[gate];
  }
}

}  // namespace

size_t state_bytes(const Layer& layer) {
  size_t each = 0;
  dispatch_cell(layer, [&](auto element, auto highway) {
    using T = decltype(element);
    each = std::max(sizeof(typename ForwardCells<T, highway(), kUnits>::State),
                    sizeof(typename BackwardCells<T, highway(), kUnits>::State));
  });
  return each * thread_count(layer);
}

void forward_step(const ForwardArgs& args, const StepBuffers& buffers, int steps_done,
                  cudaStream_t stream) {
  dispatch_cell(args.layer, [&](auto element, auto highway) {
    Launch(ceil_div(thread_count(args.layer), kThreads), kThreads, stream)
        .with_dependent_launch()
        .run(lstm_forward_step<decltype(element), highway()>, args, buffers, steps_done);
  });
}

void backward_step(const BackwardArgs& args, const StepBuffers& buffers, int steps_done,
                   cudaStream_t stream) {
  dispatch_cell(args.layer, [&](auto element, auto highway) {
    Launch(ceil_div(thread_count(args.layer), kThreads), kThreads, stream)
        .with_dependent_launch()
        .run(lstm_backward_step<decltype(element), highway()>, args, buffers, steps_done);
  });
}

}  // namespace highway_ext::rnn::cuda
