// The cell kernels of the stepwise path, which runs on any card, at any size and in any dtype.
//
// The host multiplies with cuBLAS between two launches. It reads weight_hh as it lies, so the sums
// and the backward operand have their gates in that tensor's order.
#include "common/cuda/launch.cuh"
#include "rnn/cuda/steps.cuh"

namespace highway_ext::rnn::cuda {
namespace {

constexpr int kThreads = 256;

struct ThreadCoords {
  int64_t row;
  int unit;

  __device__ explicit ThreadCoords(const Layer& layer) {
    const uint64_t thread = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
    const uint32_t row_threads = layer.padded / kStepUnits;
    row = thread / row_threads;
    unit = (thread - row * row_threads) * kStepUnits;
  }
};

template <typename T, typename Cell>
__global__ void __launch_bounds__(kThreads)
    rnn_forward_step(ForwardArgs args, StepBuffers buffers, int step) {
  constexpr CellShape kShape = Cell::shape();
  const Layer& layer = args.layer;
  const ThreadCoords coords(layer);
  ptx::griddepcontrol_launch_and_wait();
  if (coords.row >= layer.batch) return;
  if (step < 0) {
    PaddedBuffer<T, kStepUnits>(buffers.operand_of(0), layer, 1, coords.unit).at(coords.row) =
        ForwardCells<T, Cell, kStepUnits>(args, coords.unit).start(coords.row).operand;
    return;
  }
  const PaddedBuffer<AccType<T>, kStepUnits> products(buffers.sums, layer, kShape.gates,
                                                      coords.unit);
  const bool multiplied = buffers.sums != nullptr;
  Packed<AccType<T>, kStepUnits> sums[kShape.gates] = {};
#pragma unroll
  for (int block = 0; block < kShape.gates; ++block) {
    if (multiplied) sums[block] = products.at(coords.row, kShape.gate_of(block));
  }
  take_step<T, Cell, /*kProjected=*/true>(
      args, buffers, step, coords.row, coords.unit, [&](Sequence sequence, auto& z) {
        if (step == 0 && !kIsProjection<Cell> && layer.drops_initial_state(sequence)) return;
#pragma unroll
        for (int i = 0; i < Cell::shape().gates * kStepUnits; ++i) {
          z[i / kStepUnits][i % kStepUnits] += sums[i / kStepUnits][i % kStepUnits];
        }
      });
}

template <typename T, typename Cell>
__global__ void __launch_bounds__(kThreads)
    rnn_backward_step(BackwardArgs args, StepBuffers buffers, int step) {
  using Step = BackwardStep<T, Cell, kStepUnits>;
  const Layer& layer = args.layer;
  const ThreadCoords coords(layer);
  ptx::griddepcontrol_launch_and_wait();
  if (coords.row >= layer.batch) return;
  const PaddedBuffer<AccType<T>, kStepUnits> sums(buffers.sums, layer, 1, coords.unit);
  const PaddedBuffer<T, kStepUnits> operand(buffers.operand_of(0), layer, Cell::shape().gates,
                                            coords.unit);
  Step cells(args, buffers.carried, coords.unit, step);
  cells.take(
      coords.row, cells.load(coords.row),
      [&] { return sums.template at<typename Step::Values>(coords.row); },
      [&](int block, const auto& values) {
        operand.at(coords.row, Cell::shape().gate_of(block)) = values;
      });
}

template <typename Function>
void dispatch_any_cell(const Layer& layer, Function function) {
  if (layer.cell.index != kProjectionIndex) return dispatch_cell(layer, function);
  dispatch_dtype(layer.dtype, [&](auto element) { function(element, Projection{}); });
}

template <typename Kernel, typename Args>
void launch(Kernel kernel, const Args& args, const StepBuffers& buffers, int step,
            cudaStream_t stream) {
  const int64_t threads = int64_t{args.layer.batch} * (args.layer.padded / kStepUnits);
  Launch(ceil_div(threads, kThreads), kThreads, stream)
      .with_dependent_launch()
      .run(kernel, args, buffers, step);
}

}  // namespace

void forward_step(const ForwardArgs& args, const StepBuffers& buffers, int step,
                  cudaStream_t stream) {
  dispatch_any_cell(args.layer, [&](auto element, auto cell) {
    launch(rnn_forward_step<decltype(element), decltype(cell)>, args, buffers, step, stream);
  });
}

void backward_step(const BackwardArgs& args, const StepBuffers& buffers, int step,
                   cudaStream_t stream) {
  dispatch_any_cell(args.layer, [&](auto element, auto cell) {
    launch(rnn_backward_step<decltype(element), decltype(cell)>, args, buffers, step, stream);
  });
}

}  // namespace highway_ext::rnn::cuda
