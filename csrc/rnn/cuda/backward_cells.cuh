// One thread's share of the backward cell, on every GPU path: a few adjacent units of a row.
//
// Steps run from the last to the first, so a short row has zero gradients until its own last step
// comes. As in the forward cell, only one piece, `backpropagate`, waits for the recurrent sums.
#pragma once

#include "rnn/cuda/units.cuh"

namespace highway_ext::rnn::cuda {

template <typename T, bool kHighway, int kUnits>
class BackwardCells {
 public:
  static constexpr int kGates = gate_count(kHighway);
  static constexpr int kProjections = projection_count(kHighway);
  static constexpr int kSaved = saved_count(kHighway);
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
    Stored gates[kGates];
    Values previous_c;
    typename UserTensor<T, kUnits>::Words h, grad_output;
  };

  struct Derivatives {
    CellDerivatives<kHighway, AccType<T>> cells[kUnits];
    Values grad_output;
  };

  struct Gradients {
    Stored z[kProjections];
  };

  __device__ BackwardCells(const BackwardArgs& args, int unit)
      : args_(args),
        unit_(unit),
        gates_(args.gates, args.layer, kSaved, unit),
        cells_(args.cells, args.layer, 1, unit),
        grad_gates_(args.grad_gates, args.layer, kProjections, unit),
        output_(user_tensor(args.output)),
        grad_output_(args.grad_output, args.layer, unit) {
    const int padded = args.layer.padded;
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) {
      prefetcher_.template assign<T>(gate, unit, args.gates, kSaved * padded, gate * padded);
    }
    prefetcher_.template assign<AccType<T>>(kGates, unit, args.cells, padded);
    prefetcher_.template assign<T>(kGates + 1, unit, args.grad_output.data,
                                   args.grad_output.token_stride, 0, args.grad_output.unit_stride);
    if (kHighway) prefetcher_.template assign<T>(kGates + 2, unit, args.output, args.layer.hidden);
  }

  __device__ State start(int row) const {
    State state{};
    state.sequence = sequence_for(args_.layer, row, unit_);
    if (state.sequence.length == kAbsent) return state;
    state.grad_c = user_tensor(args_.grad_c_n).read(row);
    state.mask = user_tensor<AccType<T>>(args_.layer.mask).read(row, 1);
    state.grad_h_n = Stored::from(user_tensor(args_.grad_h_n).read(row));
    return state;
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
    prefetch_token<T>(args_.gates, token, kSaved * padded, kGates * padded);
    prefetch_token<AccType<T>>(args_.cells, token, padded, padded);
    if (kHighway) prefetch_token<T>(args_.output, token, hidden, hidden);
    const StridedMatrix& grad = args_.grad_output;
    if (grad.data != nullptr && grad.unit_stride == 1) {
      prefetch_token<T>(grad.data, token, grad.token_stride, hidden);
    }
  }

  __device__ void load(Sequence sequence, int step, Inputs& inputs) const {
    if (step < 0 || step >= sequence.length) return;
    const int token = args_.layer.token_of(sequence, step);
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) inputs.gates[gate] = gates_.at(token, gate);
    inputs.previous_c = cells_.template at<Values>(token);
    if (kHighway) output_.load(token, inputs.h);
    grad_output_.load(token, inputs.grad_output);
  }

  __device__ Derivatives differentiate(const Inputs& inputs) const {
    Derivatives derivatives;
#pragma unroll
    for (int i = 0; i < kUnits; ++i) {
      AccType<T> gates[kGates];
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate) gates[gate] = inputs.gates[gate][i];
      derivatives.cells[i] = derivatives_of<Math<T>, kHighway>(gates, inputs.previous_c[i],
                                                               output_.element(inputs.h, i));
      derivatives.grad_output[i] = grad_output_.element(inputs.grad_output, i);
    }
    return derivatives;
  }

  // `sums` is the next step's gate gradients times the recurrent weights.
  __device__ Gradients backpropagate(int step, const Derivatives& derivatives, const Values& sums,
                                     State& state) {
    Gradients gradients{};
    if (step >= state.sequence.length) return gradients;
    const Values from_later = grad_h_of(sums, state);
    state.grad_h_n = {};
    Values grad_z[kProjections];
#pragma unroll
    for (int i = 0; i < kUnits; ++i) {
      AccType<T> unit[kProjections];
      backpropagate_cell(derivatives.cells[i], derivatives.grad_output[i] + from_later[i],
                         state.grad_c[i], unit);
#pragma unroll
      for (int gate = 0; gate < kProjections; ++gate) {
        grad_z[gate][i] = unit[gate];
        bias_terms_[gate][i] += unit[gate];
      }
    }
#pragma unroll
    for (int gate = 0; gate < kProjections; ++gate) {
      gradients.z[gate] = Stored::from(grad_z[gate]);
    }
    return gradients;
  }

  __device__ void store(int row, Sequence sequence, int step, const Gradients& gradients) const {
    const Layer& layer = args_.layer;
    const int own = layer.token_of(sequence, step), padding = layer.padding_of(row, step);
    const int token = step < sequence.length ? own : padding;
    if (sequence.length <= (layer.is_joined() ? step : kAbsent)) return;
#pragma unroll
    for (int gate = 0; gate < kProjections; ++gate) {
      grad_gates_.at(token, gate) = gradients.z[gate];
    }
  }

  // `sums` is the first step's gradients times the recurrent weights.
  __device__ void finish(int row, const Values& sums, const State& state) const {
    if (state.sequence.length == kAbsent) return;
    user_tensor(args_.grad_h_0).write(row, Stored::from(grad_h_of(sums, state)));
    user_tensor(args_.grad_c_0).write(row, Stored::from(state.grad_c));
  }

  // Stores the sum of all the gate gradients that this thread has computed. The biases' gradients
  // come from these sums, which saves a pass over grad_gates.
  __device__ void store_bias_terms(AccType<T>* terms, int term_row) const {
    if (unit_ >= args_.layer.padded) return;
    const PaddedBuffer<AccType<T>, kUnits> buffer(terms, args_.layer, kProjections, unit_);
#pragma unroll
    for (int gate = 0; gate < kProjections; ++gate) {
      buffer.template at<Values>(term_row, gate) = bias_terms_[gate];
    }
  }

 private:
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
  Values bias_terms_[kProjections] = {};
};

}  // namespace highway_ext::rnn::cuda
