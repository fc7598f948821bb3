// The GRU cell. The two parts of n are blocks of their own, since r multiplies only one of them.
//
//   n = tanh(input part + r recurrent part)        h' = n + z (h - n)
//
// It has no memory, so `c` is h, unrounded and unmasked, and `grad_c` is h's direct gradient.
#pragma once

#include "rnn/cells/shape.h"

namespace highway_ext::rnn {

struct Gru {
  enum Block : int { kRecurrentNew, kReset, kUpdate, kNew, kBlocks };

  static constexpr const char* kName = "gru";
  HIGHWAY_INLINE static constexpr CellShape shape() {
    return {kBlocks,    /*gates=*/3,          /*projections=*/3,     /*rotation=*/kReset,
            /*kept=*/4, /*has_memory=*/false, /*reads_output=*/false};
  }

  template <typename Math, typename Real>
  HIGHWAY_INLINE static Real advance(Real* z, Real& c) {
    z[kReset] = Math::sigmoid(z[kReset]);
    z[kUpdate] = Math::sigmoid(z[kUpdate]);
    z[kNew] = Math::tanh(z[kNew] + z[kReset] * z[kRecurrentNew]);
    c = z[kNew] + z[kUpdate] * (c - z[kNew]);
    return c;
  }

  template <typename Real>
  struct Slopes {
    Real of_block[kBlocks];
    Real by_previous_h;
  };

  template <typename Math, typename Real>
  HIGHWAY_INLINE static Slopes<Real> slopes(const Real* kept, const Real& previous_h,
                                            const Real& /*h*/) {
    const Real r = kept[kReset], z = kept[kUpdate], n = kept[kNew];
    const Real of_new = (1 - z) * (1 - n * n), of_recurrent = of_new * r;
    return {{of_recurrent, of_recurrent * kept[kRecurrentNew] * (1 - r),
             (previous_h - n) * z * (1 - z), of_new},
            z};
  }

  template <typename Real>
  HIGHWAY_INLINE static void step_back(const Slopes<Real>& slopes, const Real& grad_h, Real& grad_c,
                                       Real* grad_z) {
    const Real total = grad_h + grad_c;
    for (int block = 0; block < kBlocks; ++block) grad_z[block] = slopes.of_block[block] * total;
    grad_c = total * slopes.by_previous_h;
  }
};

}  // namespace highway_ext::rnn
