// One thread's share of the forward cell, on every GPU path: a few adjacent units of a row.
//
// A step is split into load, add_bias, advance and store. Only `advance` lies on the critical path
// from one step's sums to the next step's operand, and a kernel can overlap the others with it. A
// row that has ended goes on computing from stale inputs, but stores nothing that it computes.
#pragma once

#include "rnn/cuda/units.cuh"

namespace highway_ext::rnn::cuda {

template <typename T, bool kHighway, int kUnits>
class ForwardCells {
 public:
  static constexpr int kGates = gate_count(kHighway);
  static constexpr int kProjections = projection_count(kHighway);
  static constexpr int kSaved = saved_count(kHighway);
  using Stored = Packed<T, kUnits>;
  using Values = Vector<AccType<T>, kUnits>;

  // What a row carries from one step to the next.
  struct State {
    Values c;
    Values mask;
    Stored operand;  // h times the mask
    Sequence sequence;
  };

  struct Inputs {
    Stored projected[kProjections];
  };

  // `z` holds pre-activations until `advance`, and activated gates after it.
  struct Activations {
    Values z[kProjections];
    Values previous_c;
    Stored previous_operand;
    Stored h;
  };

  __device__ ForwardCells(const ForwardArgs& args, int unit)
      : args_(args),
        unit_(unit),
        gates_(args.gates, args.layer, kSaved, unit),
        cells_(args.cells, args.layer, 1, unit),
        output_(user_tensor(args.output)) {
#pragma unroll
    for (int gate = 0; gate < kProjections; ++gate) {
      const Values input = user_tensor(args.bias_ih).read(gate);
      const Values recurrent = user_tensor(gate < kGates ? args.bias_hh : nullptr).read(gate);
#pragma unroll
      for (int i = 0; i < kUnits; ++i) bias_[gate][i] = input[i] + recurrent[i];
      prefetcher_.template assign<T>(gate, unit, args.gates, kSaved * args.layer.padded,
                                     gate * args.layer.padded);
    }
  }

  __device__ State start(int row) const {
    State state{};
    state.sequence = sequence_for(args_.layer, row, unit_);
    if (state.sequence.length == kAbsent) return state;
    const Values h = user_tensor(args_.h_0).read(row);
    state.c = user_tensor(args_.c_0).read(row);
    state.mask = user_tensor<AccType<T>>(args_.layer.mask).read(row, 1);
    state.operand = masked(h, state.mask);
    if (state.sequence.length == 0) store_final(row, Stored::from(h), state.c);
    return state;
  }

  __device__ void prefetch(Sequence sequence, int step) const {
    if (step < sequence.length) prefetcher_.prefetch(args_.layer.token_of(sequence, step));
  }

  // Prefetches the token's data for all units, and not just for this thread's.
  __device__ void prefetch_whole(Sequence sequence, int step) const {
    if (step >= sequence.length) return;
    const int padded = args_.layer.padded;
    prefetch_token<T>(args_.gates, args_.layer.token_of(sequence, step), kSaved * padded,
                      kProjections * padded);
  }

  __device__ void load(Sequence sequence, int step, Inputs& inputs) const {
    if (step >= sequence.length) return;
    const int token = args_.layer.token_of(sequence, step);
#pragma unroll
    for (int gate = 0; gate < kProjections; ++gate) {
      inputs.projected[gate] = gates_.at(token, gate);
    }
  }

  __device__ Activations add_bias(const Inputs& inputs) const {
    Activations activations;
#pragma unroll
    for (int gate = 0; gate < kProjections; ++gate) {
#pragma unroll
      for (int i = 0; i < kUnits; ++i) {
        activations.z[gate][i] = inputs.projected[gate][i] + bias_[gate][i];
      }
    }
    return activations;
  }

  // The recurrent sums must have been added to `activations.z`.
  __device__ void advance(Activations& activations, State& state) const {
    activations.previous_c = state.c;
    activations.previous_operand = state.operand;
    Values h;
#pragma unroll
    for (int i = 0; i < kUnits; ++i) {
      AccType<T> z[kProjections];
#pragma unroll
      for (int gate = 0; gate < kProjections; ++gate) z[gate] = activations.z[gate][i];
      h[i] = advance_cell<Math<T>, kHighway>(z, state.c[i]);
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate) activations.z[gate][i] = z[gate];
    }
    state.operand = masked(h, state.mask);
    activations.h = Stored::from(h);
  }

  __device__ void store(int row, int step, const Activations& activations,
                        const State& state) const {
    const bool saving = args_.cells != nullptr;
    if (step < state.sequence.length) {
      const int token = args_.layer.token_of(state.sequence, step);
      output_.write(token, activations.h);
      if (saving) {
        cells_.template at<Values>(token) = activations.previous_c;
#pragma unroll
        for (int gate = 0; gate < kGates; ++gate) {
          gates_.at(token, gate) = Stored::from(activations.z[gate]);
        }
        gates_.at(token, kGates) = activations.previous_operand;
      }
      if (step == state.sequence.length - 1) store_final(row, activations.h, state.c);
    } else if (state.sequence.length != kAbsent && !args_.layer.is_joined()) {
      const int token = args_.layer.padding_of(row, step);
      output_.write(token, {});
      if (saving) gates_.at(token, kGates) = {};
    }
  }

 private:
  __device__ static Stored masked(Values h, const Values& mask) {
#pragma unroll
    for (int i = 0; i < kUnits; ++i) h[i] *= mask[i];
    return Stored::from(h);
  }

  template <typename U = T>
  __device__ UserTensor<U, kUnits> user_tensor(const void* data) const {
    return {data, args_.layer, unit_};
  }

  __device__ void store_final(int row, const Stored& h, const Values& c) const {
    user_tensor(args_.h_n).write(row, h);
    user_tensor(args_.c_n).write(row, Stored::from(c));
  }

  const ForwardArgs& args_;
  const int unit_;
  const PaddedBuffer<T, kUnits> gates_;
  const PaddedBuffer<AccType<T>, kUnits> cells_;
  const UserTensor<T, kUnits> output_;
  Prefetcher<kUnits> prefetcher_;
  Values bias_[kProjections];
};

}  // namespace highway_ext::rnn::cuda
