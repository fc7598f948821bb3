// The highway LSTM cell and its derivative, written once for the CPU and the GPU.
//
//   c' = i g + f c        h' = r o tanh(c') + (1 - r) linear
//
// `Real` is a scalar or a SIMD vector, and `Math` supplies its sigmoid and tanh. Without the
// highway, r is 1 and there is no linear part.
#pragma once

#include "common/portable.h"

namespace highway_ext::rnn {

// The order of the gates in the weights, and in every [..., gates, hidden] buffer. The highway's
// linear projection is stored as one more gate, which has no recurrent weights and no activation.
enum Gate : int { kInput, kForget, kCandidate, kOutput, kHighwayGate, kLinear };

// The number of gates that have recurrent weights.
HIGHWAY_INLINE constexpr int gate_count(bool highway) { return highway ? 5 : 4; }
// The number of gates that have input weights.
HIGHWAY_INLINE constexpr int projection_count(bool highway) { return highway ? 6 : 4; }
// The number of vectors that a step saves: its activated gates, and then its masked input h.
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
struct CellDerivatives {
  Real of_gate[projection_count(kHighway)];  // of c' for i, f and g; of h' for the others
  Real h_by_c;
  Real c_by_previous_c;
};

template <typename Math, bool kHighway, typename Real>
HIGHWAY_INLINE CellDerivatives<kHighway, Real> derivatives_of(
    const Real (&gate)[gate_count(kHighway)], const Real& previous_c, const Real& h) {
  const Real i = gate[kInput], f = gate[kForget], g = gate[kCandidate], o = gate[kOutput];
  const Real squashed = Math::tanh(i * g + f * previous_c);
  CellDerivatives<kHighway, Real> derivatives;
  Real passed = o;
  if constexpr (kHighway) {
    const Real r = gate[kHighwayGate];
    passed = r * o;
    // (1 - r) (plain - linear) equals plain - h', so the linear part need not be saved.
    derivatives.of_gate[kHighwayGate] = r * (o * squashed - h);
    derivatives.of_gate[kLinear] = 1 - r;
  }
  derivatives.of_gate[kInput] = g * i * (1 - i);
  derivatives.of_gate[kForget] = previous_c * f * (1 - f);
  derivatives.of_gate[kCandidate] = i * (1 - g * g);
  derivatives.of_gate[kOutput] = passed * squashed * (1 - o);
  derivatives.h_by_c = passed * (1 - squashed * squashed);
  derivatives.c_by_previous_c = f;
  return derivatives;
}

// Computes the gradients of one step's pre-activations, and moves `grad_c` one step back.
template <bool kHighway, typename Real>
HIGHWAY_INLINE void backpropagate_cell(const CellDerivatives<kHighway, Real>& derivatives,
                                       const Real& grad_h, Real& grad_c,
                                       Real (&grad_z)[projection_count(kHighway)]) {
  grad_c += grad_h * derivatives.h_by_c;
  for (int gate = 0; gate < projection_count(kHighway); ++gate) {
    grad_z[gate] = derivatives.of_gate[gate] * (gate < kOutput ? grad_c : grad_h);
  }
  grad_c *= derivatives.c_by_previous_c;
}

}  // namespace highway_ext::rnn
