// The activations. A *curve* is any that a clamp cannot do: to add one, give it an entry in
// Activation, kActivationNames and with_curve.
//
// Each is a fixed sequence of correctly rounded float32 operations, so both devices give the same
// bits. A math library's exp and a GPU's approximations would not. A result is within 1e-5 of the
// true one, or of that times the input if the input is larger than 1.
#pragma once

#include <cmath>

#include "common/arithmetic.h"

namespace highway_ext::int8 {

enum class Activation : uint8_t {
  kNone,
  kRelu,
  kRelu6,
  kLeakyRelu,
  kPrelu,
  kHardsigmoid,
  kHardswish,
  kSigmoid,
  kTanh,
  kSilu,
  kMish,
  kGelu,
  kGeluTanh,
};

// From kRelu on.
inline constexpr const char* kActivationNames[]{
    "relu",    "relu6", "leaky_relu", "prelu", "hardsigmoid", "hardswish",
    "sigmoid", "tanh",  "silu",       "mish",  "gelu",        "gelu_tanh"};

HIGHWAY_INLINE constexpr bool has_slope(Activation activation) {
  return activation == Activation::kLeakyRelu || activation == Activation::kPrelu;
}

namespace curves {

inline constexpr float kLog2E = 1.44269504f;

// Returns x * slope + 1/2 within [0, 1], and 0 for NaN. On a GPU it is one instruction.
HIGHWAY_INLINE float ramp(float x, float slope) {
  const float value = fmaf(x, slope, 0.5f);
#ifdef __CUDA_ARCH__
  return __saturatef(value);
#else
  const float raised = value > 0 ? value : 0;
  return raised < 1 ? raised : 1;
#endif
}

// `value` is from 1 to 2^100. There, one step of Newton's makes the GPU's estimate exact.
HIGHWAY_INLINE float reciprocal(float value) {
#ifdef __CUDA_ARCH__
  float estimate;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(value));
  return fmaf(estimate, fmaf(-value, estimate, 1), estimate);
#else
  return 1 / value;
#endif
}

// Returns 2^(x * rate) + addend, with the exponent kept within 64 of zero.
HIGHWAY_INLINE float power_plus(float x, float rate, float addend) {
  // Adding this rounds to an integer, and leaves a float's biased exponent in the lowest bits.
  constexpr float kRounder = 0x1.8p23f + 127 - 64;
  const float place = ramp(x, rate / 128);
  const float rounded = fmaf(place, 128, kRounder);
  const float rest = fmaf(place, 128, kRounder - rounded);
  float power = fmaf(rest, 0.00958285574f, 0.0559064671f);
  power = fmaf(rest, power, 0.240240991f);
  power = fmaf(rest, power, 0.693124175f);
  power = fmaf(rest, power, 1);
  return fmaf(power, bit_cast<float>(bit_cast<uint32_t>(rounded) << 23), addend);
}

HIGHWAY_INLINE float sigmoid(float x, float rate = 1) {
  return reciprocal(power_plus(x, -rate * kLog2E, 1));
}

// tanh(softplus(x)) is n / (n + 2), where n = e^x (e^x + 2).
HIGHWAY_INLINE float mish_gate(float x) {
  const float power = power_plus(x < 16 ? x : 16, kLog2E, 0);
  const float n = unfused_product(power, power + 2);
  return unfused_product(n, reciprocal(n + 2));
}

// The polynomial is fitted to the logit of the normal distribution function.
HIGHWAY_INLINE float gelu_gate(float x) {
  const float square = unfused_product(x, x);
  float rate = fmaf(square, 2.23818994e-06f, -6.11624363e-05f);
  rate = fmaf(square, rate, -2.49721249e-04f);
  rate = fmaf(square, rate, 7.29375791e-02f);
  rate = fmaf(square, rate, 1.59565627f);
  return sigmoid(unfused_product(x, rate));
}

HIGHWAY_INLINE float gelu_tanh_gate(float x) {
  return sigmoid(unfused_product(x, fmaf(unfused_product(x, x), 0.044715f, 1)), 1.59576912f);
}

HIGHWAY_INLINE float unless_nan(float x, float result) { return x == x ? result : x; }

}  // namespace curves

// Calls `use(curve)`, where `curve(x, slope)` applies the activation. So a loop inside `use` has no
// branch.
template <typename Use>
HIGHWAY_INLINE void with_curve(Activation activation, const Use& use) {
  using namespace curves;
#define HIGHWAY_CURVE(expression)                      \
  return use([](float x, [[maybe_unused]] float slope) \
                 __attribute__((always_inline)) { return expression; })
  switch (activation) {
    case Activation::kNone:
      return;
    case Activation::kRelu:
      HIGHWAY_CURVE(x < 0 ? 0 : x);
    case Activation::kRelu6:
      HIGHWAY_CURVE(clamp(x, 0.0f, 6.0f));
    case Activation::kLeakyRelu:
    case Activation::kPrelu:
      HIGHWAY_CURVE(unfused_product(x, x < 0 ? slope : 1));
    case Activation::kHardsigmoid:
      HIGHWAY_CURVE(unless_nan(x, ramp(x, 1.0f / 6)));
    case Activation::kHardswish:
      HIGHWAY_CURVE(unfused_product(x, ramp(x, 1.0f / 6)));
    case Activation::kSigmoid:
      HIGHWAY_CURVE(unless_nan(x, sigmoid(x)));
    case Activation::kTanh:
      HIGHWAY_CURVE(unless_nan(x, fmaf(sigmoid(x, 2), 2, -1)));
    case Activation::kSilu:
      HIGHWAY_CURVE(unfused_product(x, sigmoid(x)));
    case Activation::kMish:
      HIGHWAY_CURVE(unfused_product(x, mish_gate(x)));
    case Activation::kGelu:
      HIGHWAY_CURVE(unfused_product(x, gelu_gate(x)));
    case Activation::kGeluTanh:
      HIGHWAY_CURVE(unfused_product(x, gelu_tanh_gate(x)));
  }
#undef HIGHWAY_CURVE
}

}  // namespace highway_ext::int8
