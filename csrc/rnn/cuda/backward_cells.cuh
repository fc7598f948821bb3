// One thread's share of the backward cell, on every GPU path: a few adjacent units of a row.
//
// Steps run from the last to the first, so a short row has zero gradients until its own last step
// comes. As in the forward cell, only one piece, `backpropagate`, waits for the recurrent sums.
#pragma once

#include "rnn/cuda/units.cuh"

namespace highway_ext::rnn::cuda {

template <typename T, typename Cell, int kUnits>
class BackwardCells {
 public:
  static constexpr int kBlocks = Cell::shape().blocks;
  static constexpr int kGates = Cell::shape().gates;
  static constexpr int kKept = Cell::shape().kept;
  static constexpr int kSaved = Cell::shape().saved();
  static constexpr bool kHasMemory = Cell::shape().has_memory;
  static constexpr bool kReadsOutput = Cell::shape().reads_output;
  using Stored = Packed<T, kUnits>;
  using Values = Vector<AccType<T>, kUnits>;

  // What a row carries from one step to the one before.
  struct State {
    Values grad_c;
    Values mask;
    Stored grad_h_n;  // zero once the row's last step has used it
    Sequence sequence;
  };

  // This must start as zeros, which then stand for any input that does not exist.
  struct Inputs {
    Stored kept[kKept + 1];  // An array cannot be empty.
    Values previous_c;
    typename UserTensor<T, kUnits>::Words h, grad_output;
    uint32_t cut;  // after this step
  };

  struct Derivatives {
    typename Cell::template Slopes<AccType<T>> slopes[kUnits];
    Values grad_output;
    uint32_t cut;
  };

  struct Gradients {
    Stored z[kBlocks];
  };

  __device__ BackwardCells(const BackwardArgs& args, int unit)
      : args_(args),
        unit_(unit),
        gates_(args.gates, args.layer, kSaved, unit),
        cells_(args.cells, args.layer, 1, unit),
        grad_gates_(args.grad_gates, args.layer, kBlocks, unit),
        output_(args.output, args.layer, unit),
        grad_output_(args.grad_output, args.layer, unit) {
    const int padded = args.layer.padded;
#pragma unroll
    for (int block = 0; block < kKept; ++block) {
      prefetcher_.template assign<T>(block, unit, args.gates, kSaved * padded, block * padded);
    }
    prefetcher_.template assign<AccType<T>>(kKept, unit, kKept > 0 ? args.cells : nullptr, padded);
    prefetcher_.template assign<T>(kKept + 1, unit, args.grad_output.data,
                                   args.grad_output.token_stride, 0, args.grad_output.unit_stride);
    if (kReadsOutput) {
      prefetcher_.template assign<T>(kKept + 2, unit, args.output.data, args.output.token_stride);
    } else {
      prefetcher_.template assign<uint8_t>(kKept + 2, unit, args.layer.resets, 1, 0, 0);
    }
  }

  __device__ State start(int row) const {
    State state{};
    state.sequence = sequence_for(args_.layer, row, unit_);
    if (state.sequence.length == kAbsent) return state;
    if (kHasMemory) state.grad_c = user_tensor(args_.grad_c_n).read(row);
    state.mask = user_tensor<AccType<T>>(args_.layer.mask).read(row, 1);
    const bool resumes = args_.carried.before != nullptr;
    if (kHasMemory || !resumes)
      state.grad_h_n = Stored::from(user_tensor(args_.grad_h_n).read(row));
    if (resumes) state.grad_c = carried(args_.carried.before, row);
    return state;
  }

  // Returns the state of a row whose later steps another launch has taken.
  __device__ State resume(int row, Sequence sequence, const Values& grad_c) const {
    return {grad_c, user_tensor<AccType<T>>(args_.layer.mask).read(row, 1), {}, sequence};
  }

  __device__ void prefetch(Sequence sequence, int step) const {
    if (step < 0 || step >= sequence.length) return;
    prefetcher_.prefetch(args_.layer.token_of(sequence, step));
  }

  // Prefetches the token's data for all units, and not just for this thread's.
  __device__ void prefetch_whole(Sequence sequence, int step) const {
    if (step < 0 || step >= sequence.length) return;
    const int padded = args_.layer.padded, hidden = args_.layer.hidden,
              token = args_.layer.token_of(sequence, step);
    prefetch_token<T>(args_.gates, token, kSaved * padded, kKept * padded);
    prefetch_token<AccType<T>>(args_.cells, token, padded, padded);
    if (kReadsOutput)
      prefetch_token<T>(args_.output.data, token, args_.output.token_stride, hidden);
    const StridedMatrix& grad = args_.grad_output;
    if (grad.data != nullptr && grad.unit_stride == 1) {
      prefetch_token<T>(grad.data, token, grad.token_stride, hidden);
    }
  }

  __device__ void load(Sequence sequence, int step, Inputs& inputs) const {
    if (step < 0 || step >= sequence.length) return;
    const int token = args_.layer.token_of(sequence, step);
#pragma unroll
    for (int block = 0; block < kKept; ++block) inputs.kept[block] = gates_.at(token, block);
    if (kKept > 0) inputs.previous_c = cells_.template at<Values>(token);
    if (kReadsOutput) output_.load(token, inputs.h);
    grad_output_.load(token, inputs.grad_output);
    inputs.cut = args_.layer.cut_after(sequence, step);
  }

  __device__ Derivatives differentiate(const Inputs& inputs) const {
    Derivatives derivatives;
    derivatives.cut = inputs.cut;
#pragma unroll
    for (int i = 0; i < kUnits; ++i) {
      AccType<T> kept[kKept + 1];
#pragma unroll
      for (int block = 0; block < kKept; ++block) kept[block] = inputs.kept[block][i];
      derivatives.slopes[i] =
          Cell::template slopes<Math<T>>(kept, inputs.previous_c[i], output_.element(inputs.h, i));
      derivatives.grad_output[i] = grad_output_.element(inputs.grad_output, i);
    }
    return derivatives;
  }

  // `sums` is the next step's gate gradients times the recurrent weights.
  __device__ Gradients backpropagate(int step, const Derivatives& derivatives, const Values& sums,
                                     State& state) {
    Gradients gradients{};
    if (step >= state.sequence.length) return gradients;
    Values from_later = grad_h_of(sums, state);
    state.grad_h_n = {};
    Values grad_z[kBlocks];
#pragma unroll
    for (int i = 0; i < kUnits; ++i) {
      AccType<T> unit[kBlocks];
      clear_at(derivatives.cut, from_later[i]);
      clear_at(derivatives.cut, state.grad_c[i]);
      Cell::step_back(derivatives.slopes[i], derivatives.grad_output[i] + from_later[i],
                      state.grad_c[i], unit);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        grad_z[block][i] = unit[block];
        bias_terms_[block][i] += unit[block];
      }
    }
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      gradients.z[block] = Stored::from(grad_z[block]);
    }
    return gradients;
  }

  __device__ void store(int row, Sequence sequence, int step, const Gradients& gradients) const {
    const Layer& layer = args_.layer;
    const int own = layer.token_of(sequence, step), padding = layer.padding_of(row, step);
    const int token = step < sequence.length ? own : padding;
    if (sequence.length <= (layer.is_joined() ? step : kAbsent)) return;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      grad_gates_.at(token, block) = gradients.z[block];
    }
  }

  // `sums` is the first step's gradients times the recurrent weights.
  __device__ void finish(int row, const Values& sums, const State& state) const {
    if (state.sequence.length == kAbsent) return;
    Values grad_h = grad_h_of(sums, state), grad_c = state.grad_c;
#pragma unroll
    for (int i = 0; i < kUnits && !kHasMemory; ++i) grad_h[i] += grad_c[i];
    if (args_.layer.drops_initial_state(state.sequence)) grad_h = grad_c = {};
    user_tensor(args_.grad_h_0).write(row, Stored::from(grad_h));
    if (kHasMemory) user_tensor(args_.grad_c_0).write(row, Stored::from(grad_c));
    if (args_.carried.after != nullptr)
      carried(args_.carried.after, row) = kHasMemory ? grad_c : grad_h;
  }

  // Stores the sum of all the gate gradients that this thread has computed. The biases' gradients
  // come from these sums, which saves a pass over grad_gates.
  __device__ void store_bias_terms(AccType<T>* terms, int term_row) const {
    if (unit_ >= args_.layer.padded) return;
    const PaddedBuffer<AccType<T>, kUnits> buffer(terms, args_.layer, kBlocks, unit_);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      buffer.template at<Values>(term_row, block) = bias_terms_[block];
    }
  }

  // Adds it to what is there instead. It needs Hopper.
  __device__ void add_bias_terms(float* terms, int term_row) const {
    const PaddedBuffer<float, kUnits> buffer(terms, args_.layer, kBlocks, unit_);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      ptx::red_add(buffer.template at<Values>(term_row, block), bias_terms_[block]);
    }
  }

 private:
  __device__ Values& carried(const void* data, int row) const {
    return PaddedBuffer<AccType<T>, kUnits>(data, args_.layer, 1, unit_).template at<Values>(row);
  }

  __device__ static Values grad_h_of(const Values& sums, const State& state) {
    Values grad_h;
#pragma unroll
    for (int i = 0; i < kUnits; ++i) grad_h[i] = state.mask[i] * sums[i] + state.grad_h_n[i];
    return grad_h;
  }

  template <typename U = T>
  __device__ UserTensor<U, kUnits> user_tensor(const void* data) const {
    return {data, args_.layer, unit_};
  }

  const BackwardArgs& args_;
  const int unit_;
  const PaddedBuffer<T, kUnits> gates_;
  const PaddedBuffer<AccType<T>, kUnits> cells_;
  const PaddedBuffer<T, kUnits> grad_gates_;
  const UserTensor<T, kUnits> output_;
  const UserTensor<T, kUnits> grad_output_;
  Prefetcher<kUnits> prefetcher_;
  Values bias_terms_[kBlocks] = {};
};

}  // namespace highway_ext::rnn::cuda
