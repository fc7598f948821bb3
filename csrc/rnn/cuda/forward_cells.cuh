// One thread's share of the forward cell, on every GPU path: a few adjacent units of a row.
//
// A step is split into load, add_bias, advance and store. Only `advance` lies on the critical path
// from one step's sums to the next step's operand, and a kernel can overlap the others with it. A
// row that has ended goes on computing from stale inputs, but stores nothing that it computes.
#pragma once

#include "rnn/cuda/units.cuh"

namespace highway_ext::rnn::cuda {

template <typename T, typename Cell, int kUnits>
class ForwardCells {
 public:
  static constexpr int kBlocks = Cell::shape().blocks;
  static constexpr int kGates = Cell::shape().gates;
  static constexpr int kFirstProjection = Cell::shape().first_projection();
  static constexpr int kKept = Cell::shape().kept;
  static constexpr int kSaved = Cell::shape().saved();
  static constexpr bool kHasMemory = Cell::shape().has_memory;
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
    Stored projected[kBlocks];
    uint32_t cut;  // after this step
  };

  // `z` holds pre-activations until `advance`, and activated gates after it.
  struct Activations {
    Values z[kBlocks];
    Values previous_c;
    Stored previous_operand;
    Stored h;
    uint32_t cut;
  };

  __device__ ForwardCells(const ForwardArgs& args, int unit)
      : args_(args),
        unit_(unit),
        gates_(args.gates, args.layer, kSaved, unit),
        cells_(args.cells, args.layer, 1, unit),
        output_({args.output, args.output_stride, 1}, args.layer, unit) {
    if constexpr (kFirstProjection < kBlocks) {
      user_tensor(args.bias_ih)
          .template add_rows<kBlocks - kFirstProjection>(bias_ + kFirstProjection,
                                                         [](int row) { return row; });
    }
    user_tensor(args.bias_hh).template add_rows<kGates>(bias_, [](int block) {
      return Cell::shape().gate_of(block);
    });
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const bool projects = block >= kFirstProjection;
      prefetcher_.template assign<T>(block, unit, projects ? args.gates : nullptr,
                                     kSaved * args.layer.padded, block * args.layer.padded);
    }
    prefetcher_.template assign<uint8_t>(kBlocks, unit, args.layer.resets, 1, 0, 0);
  }

  __device__ State start(int row) const {
    State state{};
    state.sequence = sequence_for(args_.layer, row, unit_);
    if (state.sequence.length == kAbsent) return state;
    Values h = user_tensor(args_.h_0).read(row);
    state.c = kHasMemory ? user_tensor(args_.c_0).read(row) : h;
    if (args_.carried.before != nullptr && state.sequence.length > 0)
      state.c = carried(args_.carried.before, row);
    if (args_.layer.drops_initial_state(state.sequence)) h = state.c = {};
    state.mask = user_tensor<AccType<T>>(args_.layer.mask).read(row, 1);
    state.operand = masked(h, state.mask);
    if (state.sequence.length == 0) store_final(row, Stored::from(h), state.c);
    return state;
  }

  // Returns the state of a row whose earlier steps another launch has taken.
  __device__ State resume(int row, const Values& c, const Stored& operand) const {
    return {c, user_tensor<AccType<T>>(args_.layer.mask).read(row, 1), operand,
            args_.layer.sequence_of(row)};
  }

  __device__ void prefetch(Sequence sequence, int step) const {
    if (step < sequence.length) prefetcher_.prefetch(args_.layer.token_of(sequence, step));
  }

  // Prefetches the token's data for all units, and not just for this thread's.
  __device__ void prefetch_whole(Sequence sequence, int step) const {
    if (step >= sequence.length) return;
    const int padded = args_.layer.padded;
    prefetch_token<T>(args_.gates, args_.layer.token_of(sequence, step), kSaved * padded,
                      kBlocks * padded);
  }

  __device__ void load(Sequence sequence, int step, Inputs& inputs) const {
    // A padded unit gets NaN from its row's, by zero weights. It must not carry that past a cut.
    inputs.cut = 1;
    if (step >= sequence.length) return;
    const int token = args_.layer.token_of(sequence, step);
#pragma unroll
    for (int block = kFirstProjection; block < kBlocks; ++block) {
      inputs.projected[block] = gates_.at(token, block);
    }
    inputs.cut = args_.layer.cut_after(sequence, step);
  }

  __device__ Activations add_bias(const Inputs& inputs) const {
    Activations activations;
    activations.cut = inputs.cut;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      activations.z[block] = bias_[block];
#pragma unroll
      for (int i = 0; i < kUnits && block >= kFirstProjection; ++i) {
        activations.z[block][i] += inputs.projected[block][i];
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
      AccType<T> z[kBlocks];
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) z[block] = activations.z[block][i];
      h[i] = Cell::template advance<Math<T>>(z, state.c[i]);
      clear_at(activations.cut, state.c[i]);
#pragma unroll
      for (int block = 0; block < kKept; ++block) activations.z[block][i] = z[block];
    }
    state.operand = masked(h, state.mask);
#pragma unroll
    for (auto& word : state.operand.words.values) clear_at(activations.cut, word);
    activations.h = Stored::from(h);
  }

  __device__ void store(int row, int step, const Activations& activations,
                        const State& state) const {
    const bool saving = args_.cells != nullptr;
    if (step < state.sequence.length) {
      const int token = args_.layer.token_of(state.sequence, step);
      output_.write(token, activations.h);
      if (saving) {
        if (kKept > 0) cells_.template at<Values>(token) = activations.previous_c;
#pragma unroll
        for (int block = 0; block < kKept; ++block) {
          gates_.at(token, block) = Stored::from(activations.z[block]);
        }
        gates_.at(token, kKept) = activations.previous_operand;
      }
      if (step == state.sequence.length - 1) store_final(row, activations.h, state.c);
    } else if (state.sequence.length != kAbsent && !args_.layer.is_joined()) {
      const int token = args_.layer.padding_of(row, step);
      output_.write(token, {});
      if (saving) gates_.at(token, kKept) = {};
    }
  }

  // A kernel that runs in chunks calls this after its last step. It is not read for a row that
  // ended.
  __device__ void pause(int row, const State& state) const {
    if (args_.carried.after != nullptr && state.sequence.length > 0)
      carried(args_.carried.after, row) = state.c;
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

  __device__ Values& carried(const void* data, int row) const {
    return PaddedBuffer<AccType<T>, kUnits>(data, args_.layer, 1, unit_).template at<Values>(row);
  }

  __device__ void store_final(int row, const Stored& h, const Values& c) const {
    user_tensor(args_.h_n).write(row, h);
    if (kHasMemory) user_tensor(args_.c_n).write(row, Stored::from(c));
  }

  const ForwardArgs& args_;
  const int unit_;
  const PaddedBuffer<T, kUnits> gates_;
  const PaddedBuffer<AccType<T>, kUnits> cells_;
  const UserTensor<T, kUnits> output_;
  Prefetcher<kUnits> prefetcher_;
  Values bias_[kBlocks] = {};
};

}  // namespace highway_ext::rnn::cuda
