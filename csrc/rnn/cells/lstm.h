// The LSTM cell.
//
//   c' = i g + f c        h' = o tanh(c')
#pragma once

#include "rnn/cells/shape.h"

namespace highway_ext::rnn {

struct Lstm {
  enum Block : int { kInput, kForget, kCandidate, kOutput, kBlocks };

  static constexpr const char* kName = "lstm";
  HIGHWAY_INLINE static constexpr CellShape shape() {
    return {kBlocks,    /*gates=*/4,         /*projections=*/4,     /*rotation=*/0,
            /*kept=*/4, /*has_memory=*/true, /*reads_output=*/false};
  }

  template <typename Math, typename Real>
  HIGHWAY_INLINE static Real advance(Real* z, Real& c) {
    z[kInput] = Math::sigmoid(z[kInput]);
    z[kForget] = Math::sigmoid(z[kForget]);
    z[kCandidate] = Math::tanh(z[kCandidate]);
    z[kOutput] = Math::sigmoid(z[kOutput]);
    c = z[kInput] * z[kCandidate] + z[kForget] * c;
    return z[kOutput] * Math::tanh(c);
  }

  template <typename Real>
  struct Slopes {
    Real of_block[kBlocks];  // of c' for i, f and g, and of h' for o
    Real h_by_c;
    Real c_by_previous_c;
  };

  template <typename Math, typename Real>
  HIGHWAY_INLINE static Slopes<Real> slopes(const Real* kept, const Real& previous_c,
                                            const Real& /*h*/) {
    return slopes_with(kept, previous_c, squashed<Math>(kept, previous_c), kept[kOutput]);
  }

  template <typename Real>
  HIGHWAY_INLINE static void step_back(const Slopes<Real>& slopes, const Real& grad_h, Real& grad_c,
                                       Real* grad_z) {
    grad_c += grad_h * slopes.h_by_c;
    for (int block = 0; block < kBlocks; ++block) {
      grad_z[block] = slopes.of_block[block] * (block < kOutput ? grad_c : grad_h);
    }
    grad_c *= slopes.c_by_previous_c;
  }

  // Returns tanh(c').
  template <typename Math, typename Real>
  HIGHWAY_INLINE static Real squashed(const Real* kept, const Real& previous_c) {
    return Math::tanh(kept[kInput] * kept[kCandidate] + kept[kForget] * previous_c);
  }

  // `passed` is what multiplies tanh(c') in the output: o, or o times a further gate.
  template <typename Real>
  HIGHWAY_INLINE static Slopes<Real> slopes_with(const Real* kept, const Real& previous_c,
                                                 const Real& squashed, const Real& passed) {
    const Real i = kept[kInput], f = kept[kForget], g = kept[kCandidate], o = kept[kOutput];
    return {
        {g * i * (1 - i), previous_c * f * (1 - f), i * (1 - g * g), passed * squashed * (1 - o)},
        passed * (1 - squashed * squashed),
        f};
  }
};

}  // namespace highway_ext::rnn
