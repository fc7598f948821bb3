// A forward step on the two paths that have a launch for each. A thread owns two units of one row,
// and keeps their state in global memory from one launch to the next.
#pragma once

#include "rnn/cuda/forward_cells.cuh"
#include "rnn/cuda/launchers.h"

namespace highway_ext::rnn::cuda {

inline constexpr int kStepUnits = 2;

// `add_sums(sequence, z)` adds the products to the blocks' biases. With kProjected, the input's
// projections are in args.gates, and only the recurrent products are left to add.
template <typename T, typename Cell, bool kProjected, typename AddSums>
__device__ __forceinline__ void take_step(const ForwardArgs& args, const StepBuffers& buffers,
                                          int step, int row, int unit, AddSums add_sums) {
  using ThreadCells = ForwardCells<T, Cell, kStepUnits>;
  using Values = typename ThreadCells::Values;
  const Layer& layer = args.layer;
  const ThreadCells cells(args, unit);
  const PaddedBuffer<AccType<T>, kStepUnits> carried(buffers.carried, layer, 1, unit);
  const auto operand = [&](int at_step) -> auto& {
    return PaddedBuffer<T, kStepUnits>(buffers.operand_of(at_step), layer, 1, unit).at(row);
  };

  auto state = step == 0 ? cells.start(row)
                         : cells.resume(row, carried.template at<Values>(row), operand(step));
  typename ThreadCells::Inputs inputs{};
  if constexpr (kProjected) {
    cells.load(state.sequence, step, inputs);
  } else {
    inputs.cut = step < state.sequence.length ? layer.cut_after(state.sequence, step) : 1;
  }
  auto activations = cells.add_bias(inputs);
  add_sums(state.sequence, activations.z);
  cells.advance(activations, state);
  cells.store(row, step, activations, state);
  if (step + 1 == layer.steps) return;
  carried.template at<Values>(row) = state.c;
  operand(step + 1) = state.operand;
}

}  // namespace highway_ext::rnn::cuda
