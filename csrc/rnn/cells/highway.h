// The highway LSTM cell: a gate r mixes an LSTM's output with a linear projection of the input.
//
//   h' = r o tanh(c') + (1 - r) linear
#pragma once

#include "rnn/cells/lstm.h"

namespace highway_ext::rnn {

struct Highway {
  enum Block : int { kMix = Lstm::kBlocks, kLinear, kBlocks };

  static constexpr const char* kName = "highway";
  HIGHWAY_INLINE static constexpr CellShape shape() {
    return {kBlocks,    /*gates=*/5,         /*projections=*/6,    /*rotation=*/0,
            /*kept=*/5, /*has_memory=*/true, /*reads_output=*/true};
  }

  template <typename Math, typename Real>
  HIGHWAY_INLINE static Real advance(Real* z, Real& c) {
    const Real plain = Lstm::advance<Math>(z, c);
    z[kMix] = Math::sigmoid(z[kMix]);
    return z[kMix] * plain + (1 - z[kMix]) * z[kLinear];
  }

  template <typename Real>
  struct Slopes {
    Lstm::Slopes<Real> inner;
    Real of_mix;
    Real of_linear;
  };

  template <typename Math, typename Real>
  HIGHWAY_INLINE static Slopes<Real> slopes(const Real* kept, const Real& previous_c,
                                            const Real& h) {
    const Real squashed = Lstm::squashed<Math>(kept, previous_c);
    const Real r = kept[kMix], o = kept[Lstm::kOutput];
    // (1 - r) (plain - linear) equals plain - h', so the linear part need not be kept.
    return {Lstm::slopes_with<Real>(kept, previous_c, squashed, r * o), r * (o * squashed - h),
            1 - r};
  }

  template <typename Real>
  HIGHWAY_INLINE static void step_back(const Slopes<Real>& slopes, const Real& grad_h, Real& grad_c,
                                       Real* grad_z) {
    Lstm::step_back(slopes.inner, grad_h, grad_c, grad_z);
    grad_z[kMix] = slopes.of_mix * grad_h;
    grad_z[kLinear] = slopes.of_linear * grad_h;
  }
};

}  // namespace highway_ext::rnn
