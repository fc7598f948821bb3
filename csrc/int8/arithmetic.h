// How an int32 sum becomes an output. Both devices use this code, so they agree bit for bit. Every
// operation is one rounded float32 operation, and the compiler may fuse none with the next.
#pragma once

#include <cfloat>
#include <cmath>

#include "common/arithmetic.h"
#include "int8/args.h"

namespace highway_ext::int8 {

// A ratio of scales may overflow. It is kept finite, so that its product with 0 is 0 and not NaN.
HIGHWAY_INLINE float finite_ratio(float scale, float divisor) {
  return fminf(scale / divisor, FLT_MAX);
}

// Returns the real value of one unit of what the activation is applied to.
HIGHWAY_INLINE float unit_of(const Quantization& q) { return q.curved() ? 1 : q.output_scale.at(); }

// Returns the factor that converts a channel's sum to those units.
HIGHWAY_INLINE float multiplier_of(const Quantization& q, int channel) {
  return finite_ratio(unfused_product(q.input_scale.at(), q.weight_scale.at(channel)), unit_of(q));
}

// Returns the factor that converts a curve's result to the output's units.
HIGHWAY_INLINE float gain_of(const Quantization& q, int channel) {
  return finite_ratio(q.curve_gain.at(channel), q.output_scale.at());
}

// The values that all output channels share.
struct Constants {
  int32_t input_zero_point, output_zero_point, residual_zero_point;
  float residual_multiplier;
  float low, high;  // the activation and the output type's range, before the zero point is added
  int32_t sums_may_wrap;  // whether any bias is past `safe_bias`, so that sums need `unwrapped`
  float origin;  // A curve adds the output's zero point itself, and `output_zero_point` is then 0.
  Activation curve;
  bool residual_last;
};

HIGHWAY_INLINE Constants constants_of(const Quantization& q) {
  const bool curved = q.curved();
  const int zero_point = q.output_zero_point.at();
  Constants constants{
      q.input_zero_point.at(),
      curved ? 0 : zero_point,
      q.residual_zero_point.at(),
      finite_ratio(q.residual_scale.at(), q.residual_last ? q.output_scale.at() : unit_of(q)),
      -INFINITY,
      INFINITY,
      0,
      static_cast<float>(zero_point),
      curved ? q.activation : Activation::kNone,
      q.residual_last};
  if (is_byte(q.output_type)) {
    constants.low = static_cast<float>(lowest(q.output_type) - constants.output_zero_point);
    constants.high = static_cast<float>(highest(q.output_type) - constants.output_zero_point);
  }
  if (curved) return constants;
  if (q.activation != Activation::kNone) constants.low = 0;
  if (q.activation == Activation::kRelu6) {
    constants.high = fminf(constants.high, finite_ratio(6, q.output_scale.at()));
  }
  return constants;
}

HIGHWAY_INLINE bool may_wrap(const PrepareArgs& args, int channel) {
  const int32_t bias = args.bias.at(channel);
  return bias > args.safe_bias || bias < -args.safe_bias;
}

// Recovers the true sum. The kernels add the bias modulo 2^32, which loses nothing, because the
// products alone always fit int32.
HIGHWAY_INLINE int64_t unwrapped(int32_t sum, int32_t bias) {
  const uint32_t products = static_cast<uint32_t>(sum) - static_cast<uint32_t>(bias);
  return int64_t{static_cast<int32_t>(products)} + bias;
}

// An output is computed by these operations in order, each only if it applies:
//   value = scale_sum(sum, multiplier), or with unfused_product(*gain, multiplier)
//   value += shift[channel]
//   value = add_residual(value, residual, constants), here or with `residual_last` after the curve
//   value = to_output_units(curve(value, slope), gain, constants)
//   to_byte(value, constants), or activate(value, constants) rounded to the float type

template <typename Sum>
HIGHWAY_INLINE float scale_sum(Sum sum, float multiplier) {
  return unfused_product(static_cast<float>(sum), multiplier);
}

// `centered` is the residual less its zero point.
HIGHWAY_INLINE float add_residual(float value, float centered, const Constants& constants) {
  return value + unfused_product(centered, constants.residual_multiplier);
}

HIGHWAY_INLINE float to_output_units(float value, float gain, const Constants& constants) {
  return fmaf(value, gain, constants.origin);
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
