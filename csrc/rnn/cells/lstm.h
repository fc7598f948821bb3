// The highway LSTM cell and its derivative, written once for the CPU and the GPU.
//
//   c' = i g + f c        h' = r o tanh(c') + (1 - r) linear
//
// `Real` is a scalar or a SIMD vector, and `Math` supplies its sigmoid and tanh. Without the
// highway, r is 1 and there is no linear part.
#pragma once

#include "common/portable.h"

namespace highway_ext::rnn {

// The order of the blocks in the weights, and in every [..., blocks, hidden] buffer.
enum Block : int { kInput, kForget, kCandidate, kOutput, kHighwayGate, kLinear };

// Blocks that have recurrent weights.
HIGHWAY_INLINE constexpr int gate_count(bool highway) { return highway ? 5 : 4; }
// Blocks that have input weights.
HIGHWAY_INLINE constexpr int projection_count(bool highway) { return highway ? 6 : 4; }
// Blocks that a step saves: its activated gates, then the masked h that it was fed.
HIGHWAY_INLINE constexpr int saved_count(bool highway) { return gate_count(highway) + 1; }

// Takes one step: activates the gates of `z` in place, updates `c`, and returns the new h.
template <typename Math, bool kHighway, typename Real>
HIGHWAY_INLINE Real advance_cell(Real (&z)[projection_count(kHighway)], Real& c) {
  z[kInput] = Math::sigmoid(z[kInput]);
  z[kForget] = Math::sigmoid(z[kForget]);
  z[kCandidate] = Math::tanh(z[kCandidate]);
  z[kOutput] = Math::sigmoid(z[kOutput]);
  c = z[kInput] * z[kCandidate] + z[kForget] * c;
  const Real plain = z[kOutput] * Math::tanh(c);
  if constexpr (kHighway) {
    z[kHighwayGate] = Math::sigmoid(z[kHighwayGate]);
    return z[kHighwayGate] * plain + (1 - z[kHighwayGate]) * z[kLinear];
  } else {
    return plain;
  }
}

// One step's partial derivatives. They depend on saved values alone, so a kernel can compute them
// while it waits for the gradient of h.
template <bool kHighway, typename Real>
struct Slopes {
  Real of_block[projection_count(kHighway)];  // of c' for i, f and g; of h' for the others
  Real h_by_c;
  Real c_by_previous_c;
};

template <typename Math, bool kHighway, typename Real>
HIGHWAY_INLINE Slopes<kHighway, Real> slopes_of(const Real (&gate)[gate_count(kHighway)],
                                                const Real& previous_c, const Real& h) {
  const Real i = gate[kInput], f = gate[kForget], g = gate[kCandidate], o = gate[kOutput];
  const Real squashed = Math::tanh(i * g + f * previous_c);
  Slopes<kHighway, Real> slopes;
  Real passed = o;
  if constexpr (kHighway) {
    const Real r = gate[kHighwayGate];
    passed = r * o;
    // (1 - r) (plain - linear) equals plain - h', so the linear part need not be saved.
    slopes.of_block[kHighwayGate] = r * (o * squashed - h);
    slopes.of_block[kLinear] = 1 - r;
  }
  slopes.of_block[kInput] = g * i * (1 - i);
  slopes.of_block[kForget] = previous_c * f * (1 - f);
  slopes.of_block[kCandidate] = i * (1 - g * g);
  slopes.of_block[kOutput] = passed * squashed * (1 - o);
  slopes.h_by_c = passed * (1 - squashed * squashed);
  slopes.c_by_previous_c = f;
  return slopes;
}

// Undoes one step: gives the pre-activations' gradients, and moves `grad_c` one step back.
template <bool kHighway, typename Real>
HIGHWAY_INLINE void backpropagate_cell(const Slopes<kHighway, Real>& slopes, const Real& grad_h,
                                       Real& grad_c, Real (&grad_z)[projection_count(kHighway)]) {
  grad_c += grad_h * slopes.h_by_c;
  for (int block = 0; block < projection_count(kHighway); ++block) {
    grad_z[block] = slopes.of_block[block] * (block < kOutput ? grad_c : grad_h);
  }
  grad_c *= slopes.c_by_previous_c;
}

}  // namespace highway_ext::rnn
