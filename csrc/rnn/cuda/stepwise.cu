// The cell kernels of the stepwise path, which runs on any card, at any size and in any dtype.
//
// The host multiplies with cuBLAS between two launches, so a sequence of n steps has n + 1 beats.
// A thread owns two units of one row, and parks what it carries in global memory.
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

struct Place {
  int64_t thread;
  int row;
  int unit;

  __device__ explicit Place(const Layer& layer)
      : thread(static_cast<int64_t>(blockIdx.x) * kThreads + threadIdx.x),
        row(thread / (layer.padded / kUnits)),
        unit(thread % (layer.padded / kUnits) * kUnits) {}
};

template <typename T, bool kHighway>
__global__ void __launch_bounds__(kThreads)
    lstm_forward_beat(ForwardArgs args, StepBuffers buffers, int beat) {
  using Cells = ForwardCells<T, kHighway, kUnits>;
  const Place place(args.layer);
  ptx::follow_previous_kernel();
  if (place.thread >= thread_count(args.layer)) return;
  const PaddedBuffer<Wide<T>, kUnits> products(buffers.sums, args.layer, Cells::kGates, place.unit);
  const PaddedBuffer<T, kUnits> operand(buffers.operand, args.layer, 1, place.unit);
  const Cells cells(args, place.unit);
  auto& parked = static_cast<typename Cells::Carried*>(buffers.carried)[place.thread];

  auto carried = beat == 0 ? cells.start(place.row) : parked;
  if (beat > 0) {
    typename Cells::Inputs inputs{};
    cells.load(args.layer.track_of(place.row), beat - 1, inputs);
    auto step = cells.add_bias(inputs);
#pragma unroll
    for (int gate = 0; gate < Cells::kGates; ++gate) {
      const auto sums = products.at(place.row, gate);
#pragma unroll
      for (int i = 0; i < kUnits; ++i) step.z[gate][i] += sums[i];
    }
    cells.advance(step, carried);
    cells.store(place.row, beat - 1, step, carried);
  }
  parked = carried;
  operand.at(place.row) = carried.operand;
}

template <typename T, bool kHighway>
__global__ void __launch_bounds__(kThreads)
    lstm_backward_beat(BackwardArgs args, StepBuffers buffers, int beat) {
  using Cells = BackwardCells<T, kHighway, kUnits>;
  using Values = typename Cells::Values;
  const Place place(args.layer);
  ptx::follow_previous_kernel();
  if (place.thread >= thread_count(args.layer)) return;
  const PaddedBuffer<Wide<T>, kUnits> products(buffers.sums, args.layer, 1, place.unit);
  const PaddedBuffer<T, kUnits> operand(buffers.operand, args.layer, Cells::kGates, place.unit);
  Cells cells(args, place.unit);
  auto& parked = static_cast<typename Cells::Carried*>(buffers.carried)[place.thread];

  auto carried = beat == 0 ? cells.start(place.row) : parked;
  const Values sums = beat == 0 ? Values{} : products.template at<Values>(place.row);
  const int number = args.layer.steps - 1 - beat;
  if (number < 0) return cells.finish(place.row, sums, carried);

  typename Cells::Inputs inputs{};
  cells.load(args.layer.track_of(place.row), number, inputs);
  const auto gradients = cells.retreat(number, cells.differentiate(inputs), sums, carried);
  cells.store(place.row, carried.track, number, gradients);
  parked = carried;
#pragma unroll
  for (int gate = 0; gate < Cells::kGates; ++gate) {
    operand.at(place.row, gate) = gradients.z[gate];
  }
}

}  // namespace

size_t carried_bytes(const Layer& layer) {
  size_t each = 0;
  dispatch_cell(layer, [&](auto element, auto highway) {
    using T = decltype(element);
    each = std::max(sizeof(typename ForwardCells<T, highway(), kUnits>::Carried),
                    sizeof(typename BackwardCells<T, highway(), kUnits>::Carried));
  });
  return each * thread_count(layer);
}

void forward_beat(const ForwardArgs& args, const StepBuffers& buffers, int beat,
                  cudaStream_t stream) {
  dispatch_cell(args.layer, [&](auto element, auto highway) {
    Launch(ceil_div(thread_count(args.layer), kThreads), kThreads, stream)
        .overlapping()
        .run(lstm_forward_beat<decltype(element), highway()>, args, buffers, beat);
  });
}

void backward_beat(const BackwardArgs& args, const StepBuffers& buffers, int beat,
                   cudaStream_t stream) {
  dispatch_cell(args.layer, [&](auto element, auto highway) {
    Launch(ceil_div(thread_count(args.layer), kThreads), kThreads, stream)
        .overlapping()
        .run(lstm_backward_beat<decltype(element), highway()>, args, buffers, beat);
  });
}

}  // namespace highway_ext::rnn::cuda
