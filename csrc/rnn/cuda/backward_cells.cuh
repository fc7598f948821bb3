// One thread's share of the backward cell, on every GPU path: a few adjacent units of a row.
//
// Steps run from the last to the first, so a short row idles until its own last step comes, with
// zero gradients. As in the forward cell, only `retreat` has to wait for the recurrent sums.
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
  using Values = Vector<Wide<T>, kUnits>;

  // What a row takes from one step to the one before.
  struct Carried {
    Values grad_c;
    Values mask;
    Stored grad_h_n;  // zero once the row's last step has used it
    Track track;
  };

  // Must start as zeros, which stand for whatever does not exist.
  struct Inputs {
    Stored gates[kGates];
    Values previous_c;
    typename CallersTensor<T, kUnits>::Words h, grad_output;
  };

  struct Step {
    Slopes<kHighway, Wide<T>> slopes[kUnits];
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
        output_(callers(args.output)),
        grad_output_(args.grad_output, args.layer, unit) {
    const int padded = args.layer.padded;
#pragma unroll
    for (int block = 0; block < kGates; ++block) {
      prefetcher_.template assign<T>(block, unit, args.gates, kSaved * padded, block * padded);
    }
    prefetcher_.template assign<Wide<T>>(kGates, unit, args.cells, padded);
    prefetcher_.template assign<T>(kGates + 1, unit, args.grad_output.data,
                                   args.grad_output.token_stride, 0, args.grad_output.unit_stride);
    if (kHighway) prefetcher_.template assign<T>(kGates + 2, unit, args.output, args.layer.hidden);
  }

  __device__ Carried start(int row) const {
    Carried carried{};
    carried.track = track_for(args_.layer, row, unit_);
    if (carried.track.length == kAbsent) return carried;
    carried.grad_c = callers(args_.grad_c_n).read(row);
    carried.mask = callers<Wide<T>>(args_.layer.mask).read(row, 1);
    carried.grad_h_n = Stored::from(callers(args_.grad_h_n).read(row));
    return carried;
  }

  __device__ void prefetch(Track track, int number) const {
    if (number < 0 || number >= track.length) return;
    prefetcher_.prefetch(args_.layer.token_of(track, number));
  }

  // For every unit, not just this thread's.
  __device__ void prefetch_whole(Track track, int number) const {
    if (number < 0 || number >= track.length) return;
    const int padded = args_.layer.padded, hidden = args_.layer.hidden,
              token = args_.layer.token_of(track, number);
    prefetch_token<T>(args_.gates, token, kSaved * padded, kGates * padded);
    prefetch_token<Wide<T>>(args_.cells, token, padded, padded);
    if (kHighway) prefetch_token<T>(args_.output, token, hidden, hidden);
    const StridedMatrix& grad = args_.grad_output;
    if (grad.data != nullptr && grad.unit_stride == 1) {
      prefetch_token<T>(grad.data, token, grad.token_stride, hidden);
    }
  }

  __device__ void load(Track track, int number, Inputs& inputs) const {
    if (number < 0 || number >= track.length) return;
    const int token = args_.layer.token_of(track, number);
#pragma unroll
    for (int block = 0; block < kGates; ++block) inputs.gates[block] = gates_.at(token, block);
    inputs.previous_c = cells_.template at<Values>(token);
    if (kHighway) output_.load(token, inputs.h);
    grad_output_.load(token, inputs.grad_output);
  }

  __device__ Step differentiate(const Inputs& inputs) const {
    Step step;
#pragma unroll
    for (int i = 0; i < kUnits; ++i) {
      Wide<T> gates[kGates];
#pragma unroll
      for (int block = 0; block < kGates; ++block) gates[block] = inputs.gates[block][i];
      step.slopes[i] =
          slopes_of<Math<T>, kHighway>(gates, inputs.previous_c[i], output_.element(inputs.h, i));
      step.grad_output[i] = grad_output_.element(inputs.grad_output, i);
    }
    return step;
  }

  // `sums` is the later step's gradients times the recurrent weights.
  __device__ Gradients retreat(int number, const Step& step, const Values& sums, Carried& carried) {
    Gradients gradients{};
    if (number >= carried.track.length) return gradients;
    const Values from_later = grad_h_of(sums, carried);
    carried.grad_h_n = {};
    Values grad_z[kProjections];
#pragma unroll
    for (int i = 0; i < kUnits; ++i) {
      Wide<T> unit[kProjections];
      backpropagate_cell(step.slopes[i], step.grad_output[i] + from_later[i], carried.grad_c[i],
                         unit);
#pragma unroll
      for (int block = 0; block < kProjections; ++block) {
        grad_z[block][i] = unit[block];
        bias_terms_[block][i] += unit[block];
      }
    }
#pragma unroll
    for (int block = 0; block < kProjections; ++block) {
      gradients.z[block] = Stored::from(grad_z[block]);
    }
    return gradients;
  }

  __device__ void store(int row, Track track, int number, const Gradients& gradients) const {
    const Layer& layer = args_.layer;
    const int own = layer.token_of(track, number), padding = layer.padding_of(row, number);
    const int token = number < track.length ? own : padding;
    if (track.length <= (layer.is_joined() ? number : kAbsent)) return;
#pragma unroll
    for (int block = 0; block < kProjections; ++block) {
      grad_gates_.at(token, block) = gradients.z[block];
    }
  }

  // `sums` is the first step's gradients times the recurrent weights.
  __device__ void finish(int row, const Values& sums, const Carried& carried) const {
    if (carried.track.length == kAbsent) return;
    callers(args_.grad_h_0).write(row, Stored::from(grad_h_of(sums, carried)));
    callers(args_.grad_c_0).write(row, Stored::from(carried.grad_c));
  }

  // Stores the sum of every gradient that this thread has made, which saves a pass over them all.
  __device__ void store_bias_terms(Wide<T>* terms, int term_row) const {
    if (unit_ >= args_.layer.padded) return;
    const PaddedBuffer<Wide<T>, kUnits> buffer(terms, args_.layer, kProjections, unit_);
#pragma unroll
    for (int block = 0; block < kProjections; ++block) {
      buffer.template at<Values>(term_row, block) = bias_terms_[block];
    }
  }

 private:
  __device__ static Values grad_h_of(const Values& sums, const Carried& carried) {
    Values grad_h;
#pragma unroll
    for (int i = 0; i < kUnits; ++i) grad_h[i] = carried.mask[i] * sums[i] + carried.grad_h_n[i];
    return grad_h;
  }

  template <typename U = T>
  __device__ CallersTensor<U, kUnits> callers(const void* data) const {
    return {data, args_.layer, unit_};
  }

  const BackwardArgs& args_;
  const int unit_;
  const PaddedBuffer<T, kUnits> gates_;
  const PaddedBuffer<Wide<T>, kUnits> cells_;
  const PaddedBuffer<T, kUnits> grad_gates_;
  const CallersTensor<T, kUnits> output_;
  const CallersTensor<T, kUnits> grad_output_;
  Prefetcher<kUnits> prefetcher_;
  Values bias_terms_[kProjections] = {};
};

}  // namespace highway_ext::rnn::cuda
