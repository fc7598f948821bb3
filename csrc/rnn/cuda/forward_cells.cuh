// One thread's share of the forward cell, on every GPU path: a few adjacent units of a row.
//
// A step comes in pieces (load, add_bias, advance, store) so that a kernel can keep all but
// `advance` off the path from one step's sums to the next step's operand. A row that has ended goes
// on computing from stale inputs, and nothing that it computes is stored.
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
  using Values = Vector<Wide<T>, kUnits>;

  // What a row takes from one step to the next.
  struct Carried {
    Values c;
    Values mask;
    Stored operand;  // h times the mask
    Track track;
  };

  struct Inputs {
    Stored projected[kProjections];
  };

  // `z` holds pre-activations until `advance`, and activated gates after it.
  struct Step {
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
        output_(callers(args.output)) {
#pragma unroll
    for (int block = 0; block < kProjections; ++block) {
      const Values input = callers(args.bias_ih).read(block);
      const Values recurrent = callers(block < kGates ? args.bias_hh : nullptr).read(block);
#pragma unroll
      for (int i = 0; i < kUnits; ++i) bias_[block][i] = input[i] + recurrent[i];
      prefetcher_.template assign<T>(block, unit, args.gates, kSaved * args.layer.padded,
                                     block * args.layer.padded);
    }
  }

  __device__ Carried start(int row) const {
    Carried carried{};
    carried.track = track_for(args_.layer, row, unit_);
    if (carried.track.length == kAbsent) return carried;
    const Values h = callers(args_.h_0).read(row);
    carried.c = callers(args_.c_0).read(row);
    carried.mask = callers<Wide<T>>(args_.layer.mask).read(row, 1);
    carried.operand = masked(h, carried.mask);
    if (carried.track.length == 0) store_final(row, Stored::from(h), carried.c);
    return carried;
  }

  __device__ void prefetch(Track track, int number) const {
    if (number < track.length) prefetcher_.prefetch(args_.layer.token_of(track, number));
  }

  // For every unit, not just this thread's.
  __device__ void prefetch_whole(Track track, int number) const {
    if (number >= track.length) return;
    const int padded = args_.layer.padded;
    prefetch_token<T>(args_.gates, args_.layer.token_of(track, number), kSaved * padded,
                      kProjections * padded);
  }

  __device__ void load(Track track, int number, Inputs& inputs) const {
    if (number >= track.length) return;
    const int token = args_.layer.token_of(track, number);
#pragma unroll
    for (int block = 0; block < kProjections; ++block) {
      inputs.projected[block] = gates_.at(token, block);
    }
  }

  __device__ Step add_bias(const Inputs& inputs) const {
    Step step;
#pragma unroll
    for (int block = 0; block < kProjections; ++block) {
#pragma unroll
      for (int i = 0; i < kUnits; ++i) {
        step.z[block][i] = inputs.projected[block][i] + bias_[block][i];
      }
    }
    return step;
  }

  // The recurrent sums must have been added to `step.z`.
  __device__ void advance(Step& step, Carried& carried) const {
    step.previous_c = carried.c;
    step.previous_operand = carried.operand;
    Values h;
#pragma unroll
    for (int i = 0; i < kUnits; ++i) {
      Wide<T> z[kProjections];
#pragma unroll
      for (int block = 0; block < kProjections; ++block) z[block] = step.z[block][i];
      h[i] = advance_cell<Math<T>, kHighway>(z, carried.c[i]);
#pragma unroll
      for (int block = 0; block < kGates; ++block) step.z[block][i] = z[block];
    }
    carried.operand = masked(h, carried.mask);
    step.h = Stored::from(h);
  }

  __device__ void store(int row, int number, const Step& step, const Carried& carried) const {
    const bool saving = args_.cells != nullptr;
    if (number < carried.track.length) {
      const int token = args_.layer.token_of(carried.track, number);
      output_.write(token, step.h);
      if (saving) {
        cells_.template at<Values>(token) = step.previous_c;
#pragma unroll
        for (int block = 0; block < kGates; ++block) {
          gates_.at(token, block) = Stored::from(step.z[block]);
        }
        gates_.at(token, kGates) = step.previous_operand;
      }
      if (number == carried.track.length - 1) store_final(row, step.h, carried.c);
    } else if (carried.track.length != kAbsent && !args_.layer.is_joined()) {
      const int token = args_.layer.padding_of(row, number);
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
  __device__ CallersTensor<U, kUnits> callers(const void* data) const {
    return {data, args_.layer, unit_};
  }

  __device__ void store_final(int row, const Stored& h, const Values& c) const {
    callers(args_.h_n).write(row, h);
    callers(args_.c_n).write(row, Stored::from(c));
  }

  const ForwardArgs& args_;
  const int unit_;
  const PaddedBuffer<T, kUnits> gates_;
  const PaddedBuffer<Wide<T>, kUnits> cells_;
  const CallersTensor<T, kUnits> output_;
  Prefetcher<kUnits> prefetcher_;
  Values bias_[kProjections];
};

}  // namespace highway_ext::rnn::cuda
