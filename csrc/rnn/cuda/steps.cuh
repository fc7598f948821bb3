// One step of a thread's units of a row, on the paths where no thread keeps a row for the whole
// sequence. The row's state lies in global memory between steps.
//
// In a layer with a proj_size, the own cell's operand is for the Projection of the same step, and
// in the backward pass its sums come from there. So no cut lies between the two.
#pragma once

#include "rnn/cuda/backward_cells.cuh"
#include "rnn/cuda/forward_cells.cuh"
#include "rnn/cuda/launchers.h"
#include "rnn/cuda/projection.h"

namespace highway_ext::rnn::cuda {

// A thread's units, on the paths that have a launch for each step.
inline constexpr int kStepUnits = 2;

template <typename Cell>
inline constexpr bool kIsProjection = std::is_same_v<Cell, Projection>;

template <typename Cell>
__device__ bool has_projection(const Layer& layer) {
  return std::is_same_v<Cell, Lstm> && layer.proj_size > 0;
}

template <typename T, typename Cell, int kUnits>
class ForwardStep {
 public:
  using ThreadCells = ForwardCells<T, Cell, kUnits>;
  using Stored = typename ThreadCells::Stored;
  using Values = typename ThreadCells::Values;

  struct Loaded {
    typename ThreadCells::State state;
    typename ThreadCells::Inputs inputs;
  };

  __device__ ForwardStep(const ForwardArgs& args, void* carried, int unit, int step)
      : args_(args), cells_(args, unit), carried_(carried, args.layer, 1, unit), step_(step) {}

  __device__ Stored first_operand(int row) const { return cells_.start(row).operand; }
  __device__ void prefetch(int row) const { cells_.prefetch(args_.layer.sequence_of(row), step_); }

  // `previous` is the operand that the step before gave, and is read only if it is to be saved.
  // Without kProjected, the input's projections are not in args.gates.
  template <bool kProjected = true>
  __device__ Loaded load(int row, const Stored* previous) const {
    const bool saves = args_.cells != nullptr && !has_projection<Cell>(args_.layer);
    Loaded loaded{};
    auto& [state, inputs] = loaded;
    state = step_ == 0 ? cells_.start(row)
                       : cells_.resume(row, kIsProjection<Cell> ? Values{} : carried(row),
                                       saves ? *previous : Stored{});
    if constexpr (kProjected) {
      cells_.load(state.sequence, step_, inputs);
    } else {
      inputs.cut = step_ < state.sequence.length ? args_.layer.cut_after(state.sequence, step_) : 1;
    }
    return loaded;
  }

  // `add_sums(sequence, z)` adds the products to the blocks, and `hand_on` is given any operand.
  template <typename AddSums, typename HandOn>
  __device__ __forceinline__ void take(int row, Loaded loaded, AddSums add_sums,
                                       HandOn hand_on) const {
    auto& state = loaded.state;
    auto activations = cells_.add_bias(loaded.inputs);
    add_sums(state.sequence, activations.z);
    cells_.advance(activations, state);
    const bool is_last = step_ + 1 == args_.layer.steps;
    if (has_projection<Cell>(args_.layer)) {
      hand_on(activations.previous_operand = activations.h);
    } else if (!is_last) {
      hand_on(state.operand);
    }
    if (!is_last && !kIsProjection<Cell>) carried(row) = state.c;
    cells_.store(row, step_, activations, state);
  }

 private:
  __device__ Values& carried(int row) const { return carried_.template at<Values>(row); }

  const ForwardArgs& args_;
  const ThreadCells cells_;
  const PaddedBuffer<AccType<T>, kUnits> carried_;
  const int step_;
};

// Takes a forward step on a path that has a launch for each.
template <typename T, typename Cell, bool kProjected, typename AddSums>
__device__ __forceinline__ void take_step(const ForwardArgs& args, const StepBuffers& buffers,
                                          int step, int row, int unit, AddSums add_sums) {
  const ForwardStep<T, Cell, kStepUnits> cells(args, buffers.carried, unit, step);
  const auto operand = [&](int at_step) {
    return &PaddedBuffer<T, kStepUnits>(buffers.operand_of(at_step), args.layer, 1, unit).at(row);
  };
  cells.take(row, cells.template load<kProjected>(row, operand(step)), add_sums,
             [&](const auto& next) { *operand(step + 1) = next; });
}

// Step -1 has no cell, and gives the gradients of the initial state.
template <typename T, typename Cell, int kUnits>
class BackwardStep {
 public:
  using ThreadCells = BackwardCells<T, Cell, kUnits>;
  using Values = typename ThreadCells::Values;

  struct Loaded {
    typename ThreadCells::State state;
    typename ThreadCells::Inputs inputs;
  };

  __device__ BackwardStep(const BackwardArgs& args, void* carried, int unit, int step)
      : layer_(args.layer),
        cells_(args, unit),
        carried_(carried, args.layer, 1, unit),
        step_(step) {}

  __device__ const ThreadCells& cells() const { return cells_; }
  __device__ void prefetch(int row) const { cells_.prefetch(layer_.sequence_of(row), step_); }

  __device__ Loaded load(int row) const {
    const Sequence sequence = layer_.sequence_of(row);
    Loaded loaded{};
    loaded.state = step_ + 1 < sequence.length
                       ? cells_.resume(row, sequence, kIsProjection<Cell> ? Values{} : carried(row))
                       : cells_.start(row);
    cells_.load(sequence, step_, loaded.inputs);
    return loaded;
  }

  // `read_sums` is called only if there are any. `hand_on(block, values)` is given the operand.
  template <typename ReadSums, typename HandOn>
  __device__ __forceinline__ void take(int row, Loaded loaded, ReadSums read_sums, HandOn hand_on) {
    auto& state = loaded.state;
    const bool is_inner = has_projection<Cell>(layer_);
    Values sums{};
    if (step_ + (is_inner ? 0 : 1) < state.sequence.length) sums = read_sums();
    if (step_ < 0) return cells_.finish(row, sums, state);

    auto derivatives = cells_.differentiate(loaded.inputs);
    if (is_inner) derivatives.grad_output = sums, sums = {};
    const auto gradients = cells_.backpropagate(step_, derivatives, sums, state);
#pragma unroll
    for (int block = 0; block < ThreadCells::kGates; ++block) hand_on(block, gradients.z[block]);
    if (!kIsProjection<Cell>) carried(row) = state.grad_c;
    cells_.store(row, state.sequence, step_, gradients);
    if (is_inner && step_ == 0) cells_.finish(row, {}, state);
  }

 private:
  __device__ Values& carried(int row) const { return carried_.template at<Values>(row); }

  const Layer& layer_;
  ThreadCells cells_;
  const PaddedBuffer<AccType<T>, kUnits> carried_;
  const int step_;
};

}  // namespace highway_ext::rnn::cuda
