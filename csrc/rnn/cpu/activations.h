// Sigmoid and tanh of a vector: the `Math` that a cell takes.
//
// In float32 both come from one exponential, and are accurate to a few units in the last place.
// They saturate exactly, and they propagate NaN. Float64 is used for checking, so it calls libm.
#pragma once

#include <cmath>
#include <cstdint>

#include "common/portable.h"
#include "rnn/cpu/simd.h"

namespace highway_ext::rnn::cpu {

template <typename Config, typename Scalar = typename Config::Scalar>
class Activations;

template <typename Config>
class Activations<Config, float> {
  using Vector = typename Config::Vector;
  using Bits = typename VectorOf<uint32_t, sizeof(Vector)>::Type;

 public:
  HIGHWAY_INLINE static Vector sigmoid(const Vector& x) {
    // At the limit the scale is infinite, and so the result is zero.
    const Exponential e = exponential(-x, /*limit=*/88.5F);
    return 1 / (1 + e.scale * (1 + e.fraction));
  }

  HIGHWAY_INLINE static Vector tanh(const Vector& x) {
    const Exponential e = exponential(x + x, /*limit=*/20);
    const Vector minus_one = e.scale * e.fraction + (e.scale - 1);  // does not cancel near zero
    return minus_one / (minus_one + 2);
  }

 private:
  // Stands for scale * (1 + fraction), where scale is a power of two.
  struct Exponential {
    Vector scale;
    Vector fraction;
  };

  // e^x = 2^n e^r, where r = x - n ln 2 is small enough for a Taylor series.
  HIGHWAY_INLINE static Exponential exponential(const Vector& unbounded, float limit) {
    constexpr double kLn2 = 0.6931471805599453;
    constexpr float kLn2High = 355.0F / 512;  // so short that its product with n is exact
    constexpr auto kLn2Low = static_cast<float>(kLn2 - kLn2High);
    constexpr int kMantissaBits = 23;
    // Adding this rounds to an integer, and leaves its biased exponent in the lowest bits.
    constexpr float kRounder = 0x1.8p23F + 127;

    const Vector floor = Vector{} - 20, ceiling = Vector{} + limit;  // 1 + e^-20 rounds to 1
    const Vector raised = unbounded < floor ? floor : unbounded;
    const Vector x = raised > ceiling ? ceiling : raised;
    const Vector rounded = x * static_cast<float>(1 / kLn2) + kRounder;
    const Vector n = rounded - kRounder;
    const Vector r = x - n * kLn2High - n * kLn2Low;
    Vector series = r * (1.0F / 5040) + 1.0F / 720;
    for (const float factorial : {120.0F, 24.0F, 6.0F, 2.0F}) series = series * r + 1 / factorial;
    const Bits scale = load_vector<Bits>(&rounded) << kMantissaBits;
    return {load_vector<Vector>(&scale), series * (r * r) + r};
  }
};

template <typename Config>
class Activations<Config, double> {
  using Vector = typename Config::Vector;

 public:
  HIGHWAY_INLINE static Vector sigmoid(Vector x) {
    for (int lane = 0; lane < Config::kLanes; ++lane) x[lane] = std::exp(-x[lane]);
    return 1 / (1 + x);
  }

  HIGHWAY_INLINE static Vector tanh(Vector x) {
    for (int lane = 0; lane < Config::kLanes; ++lane) x[lane] = std::tanh(x[lane]);
    return x;
  }
};

}  // namespace highway_ext::rnn::cpu
