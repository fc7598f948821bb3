// How an int32 sum becomes an output. Both devices use this, so that they agree bit for bit: every
// step is one rounded float32 operation, and none is fused with the next.
#pragma once

#include <cfloat>
#include <cmath>

#include "common/arithmetic.h"
#include "int8/args.h"

namespace highway_ext::int8 {

// Values on a GPU cannot be checked without waiting for it, so they are made harmless.
HIGHWAY_INLINE float harmless_scale(float scale) { return scale > 0 ? fminf(scale, FLT_MAX) : 0; }

HIGHWAY_INLINE int harmless_zero_point(int zero_point, Element type) {
  return is_byte(type) ? clamp(zero_point, lowest(type), highest(type)) : 0;
}

// What one unit of a channel's sum is worth in the output's units.
HIGHWAY_INLINE float multiplier_of(const Quantization& q, int channel) {
  return harmless_scale(unfused_product(q.input_scale.at(), q.weight_scale.at(channel)) /
                        q.output_scale.at());
}

// What all the output channels share.
struct Constants {
  int32_t input_zero_point, output_zero_point, residual_zero_point;
  float residual_multiplier;
  float low, high;  // the activation and the output type's range, before the zero point is added
};

HIGHWAY_INLINE Constants constants_of(const Quantization& q) {
  Constants constants{harmless_zero_point(q.input_zero_point.at(), q.input_type),
                      harmless_zero_point(q.output_zero_point.at(), q.output_type),
                      harmless_zero_point(q.residual_zero_point.at(), q.residual_type),
                      harmless_scale(q.residual_scale.at() / q.output_scale.at()),
                      -INFINITY,
                      INFINITY};
  if (is_byte(q.output_type)) {
    constants.low = static_cast<float>(lowest(q.output_type) - constants.output_zero_point);
    constants.high = static_cast<float>(highest(q.output_type) - constants.output_zero_point);
  }
  if (q.activation != Activation::kNone) constants.low = 0;
  if (q.activation == Activation::kRelu6) {
    constants.high = fminf(constants.high, harmless_scale(6 / q.output_scale.at()));
  }
  return constants;
}

// An output is these steps in order, each only if it applies:
//   value = scale_sum(sum, multiplier), or with unfused_product(*gain, multiplier)
//   value += shift[channel]
//   value = add_residual(value, residual, constants)
//   to_byte(value, constants), or activate(value, constants) rounded to the float type

HIGHWAY_INLINE float scale_sum(int32_t sum, float multiplier) {
  return unfused_product(static_cast<float>(sum), multiplier);
}

// `centered` is the residual less its zero point.
HIGHWAY_INLINE float add_residual(float value, float centered, const Constants& constants) {
  return value + unfused_product(centered, constants.residual_multiplier);
}

HIGHWAY_INLINE float activate(float value, const Constants& constants) {
  return clamp(value, constants.low, constants.high);
}

// Ties go to even, and NaN to the bottom of the range.
HIGHWAY_INLINE int to_byte(float value, const Constants& constants) {
  return static_cast<int>(rintf(fminf(fmaxf(value, constants.low), constants.high))) +
         constants.output_zero_point;
}

}  // namespace highway_ext::int8
