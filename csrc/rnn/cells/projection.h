// The second half of a step of an LSTM that has a proj_size, as a cell of its own.
//
//   h' = weight_hr m,   where m is what the LSTM's cell gives
//
// Its one block is that product, so it passes its sums on as they are. cuda/projection.h shares a
// layer's arguments out between the two cells.
#pragma once

#include "rnn/cells/shape.h"

namespace highway_ext::rnn {

struct Projection {
  HIGHWAY_INLINE static constexpr CellShape shape() {
    return {/*blocks=*/1, /*gates=*/1,          /*projections=*/0,     /*rotation=*/0,
            /*kept=*/0,   /*has_memory=*/false, /*reads_output=*/false};
  }

  template <typename Math, typename Real>
  HIGHWAY_INLINE static Real advance(Real* z, Real& /*c*/) {
    return z[0];
  }

  template <typename Real>
  struct Slopes {};

  template <typename Math, typename Real>
  HIGHWAY_INLINE static Slopes<Real> slopes(const Real* /*kept*/, const Real& /*previous_c*/,
                                            const Real& /*h*/) {
    return {};
  }

  template <typename Real>
  HIGHWAY_INLINE static void step_back(const Slopes<Real>& /*slopes*/, const Real& grad_h,
                                       Real& /*grad_c*/, Real* grad_z) {
    grad_z[0] = grad_h;
  }
};

}  // namespace highway_ext::rnn
