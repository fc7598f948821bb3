// Turns a panel's sums over one tile into outputs. Each step is a plain loop over [pixels, kPanel]
// in the first-level cache, for the compiler to vectorize.
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <cstring>
#include <stdexcept>
#include <string>

#include "int8/arithmetic.h"
#include "int8/cpu/layout.h"
#include "int8/cpu/places.h"
#include "int8/cpu/tiling.h"

namespace highway_ext::int8::cpu {

class Epilogue {
 public:
  Epilogue(const ConvolveArgs& args, const Constants& constants)
      : args_(args), constants_(constants), output_(args.output), residual_(args.residual) {}

  HIGHWAY_INLINE void begin(const Task& task) {
    size_ = task.pixels() * kPanel;
    output_.find(task);
    if (args_.residual.data) residual_.find(task);
  }

  // `curve` is null unless the filter is curved.
  HIGHWAY_INLINE void finish(int32_t* sums, const PanelHead& panel, const PanelCurve* curve,
                             Range channels) {
    if (args_.output.type == Element::kInt32) {
      if (constants_.sums_may_wrap != 0) check_sums(sums, panel, channels);
      return output_.write(channels, sums);
    }
    scale(sums, panel, channels);
    if (!constants_.residual_last) add_residuals(channels);
    if (curve != nullptr) apply(*curve);
    if (constants_.residual_last) add_residuals(channels);
    if (is_byte(args_.output.type)) return write_bytes(channels);
    activate_all();
    if (args_.output.type == Element::kFloat16) return write_rounded(channels, halves_);
    if (args_.output.type == Element::kBFloat16) return write_rounded(channels, bfloats_);
    output_.write(channels, values_);
  }

 private:
  struct AsFloat {
    HIGHWAY_INLINE float operator()(float value) const { return value; }
  };

  HIGHWAY_OUT_OF_LINE void check_sums(const int32_t* sums, const PanelHead& panel,
                                      Range channels) const {
    for (int i = 0; i < size_; ++i) {
      const int32_t bias = panel.bias[i % kPanel];
      const int64_t sum = unwrapped(sums[i], bias);
      if (sum == sums[i]) continue;
      throw std::overflow_error("bias[" + std::to_string(channels.first + i % kPanel) + "] is " +
                                std::to_string(bias) + " and makes a sum of " +
                                std::to_string(sum) + ", but sums that fit int32 are expected");
    }
  }

  HIGHWAY_INLINE void scale(const int32_t* sums, const PanelHead& panel, Range channels) {
    float multipliers[kPanel], shifts[kPanel];
    for (int lane = 0; lane < kPanel; ++lane) {
      const float multiplier = panel.multiplier[lane];
      multipliers[lane] = args_.gain ? unfused_product(*args_.gain, multiplier) : multiplier;
      // Adding -0 changes no value, not even -0.
      const bool shifted = args_.shift != nullptr && lane < channels.count;
      shifts[lane] = shifted ? args_.shift[channels.first + lane] : -0.0F;
    }
    if (constants_.sums_may_wrap != 0) {
      for (int i = 0; i < size_; ++i) {
        const int lane = i % kPanel;
        values_[i] =
            scale_sum(unwrapped(sums[i], panel.bias[lane]), multipliers[lane]) + shifts[lane];
      }
      return;
    }
    for (int64_t first = 0, size = size_; first < size; first += kPanel) {
#pragma omp simd
      for (int lane = 0; lane < kPanel; ++lane) {
        values_[first + lane] = scale_sum(sums[first + lane], multipliers[lane]) + shifts[lane];
      }
    }
  }

  template <typename T, typename Center>
  HIGHWAY_INLINE void add(Range channels, T* tile, Center center) {
    residual_.read(channels, tile);
    const Constants constants = constants_;
    for (int64_t i = 0, size = size_; i < size; ++i) {
      values_[i] = add_residual(values_[i], center(tile[i]), constants);
    }
  }

  HIGHWAY_INLINE void add_residuals(Range channels) {
    if (!args_.residual.data) return;
    const Element type = args_.residual.type;
    if (is_byte(type)) add(channels, bytes_, Centering(type, constants_.residual_zero_point));
    if (type == Element::kFloat16) add(channels, halves_, AsFloat{});
    if (type == Element::kBFloat16) add(channels, bfloats_, AsFloat{});
    if (type == Element::kFloat32) add(channels, floats_, AsFloat{});
  }

  HIGHWAY_INLINE void apply(const PanelCurve& given) {
    const Constants constants = constants_;
    const PanelCurve panel = given;
    const int64_t size = size_;
    with_curve(
        constants.curve, [&](auto curve) __attribute__((always_inline)) {
          for (float* pixel = values_; pixel < values_ + size; pixel += kPanel) {
#pragma omp simd
            for (int lane = 0; lane < kPanel; ++lane) {
              pixel[lane] = to_output_units(curve(pixel[lane], panel.slope[lane]), panel.gain[lane],
                                            constants);
            }
          }
        });
  }

  HIGHWAY_INLINE void activate_all() {
    const Constants constants = constants_;
    for (int64_t i = 0, size = size_; i < size; ++i) values_[i] = activate(values_[i], constants);
  }

  // Does what `to_byte` does, without calling the math library. A float near 1.5 * 2^23 has no
  // fraction bits, so adding that number rounds to even and leaves the integer in the lowest bits.
  HIGHWAY_INLINE void write_bytes(Range channels) {
    const Constants constants = constants_;
    for (int64_t i = 0, size = size_; i < size; ++i) {
      const float raised = values_[i] > constants.low ? values_[i] : constants.low;
      const float rounded = (raised < constants.high ? raised : constants.high) + 0x1.8p23F;
      uint32_t bits;
      std::memcpy(&bits, &rounded, sizeof(bits));
      bytes_[i] = static_cast<std::byte>(bits + constants.output_zero_point);
    }
    output_.write(channels, bytes_);
  }

  template <typename T>
  HIGHWAY_INLINE void write_rounded(Range channels, T* tile) {
    for (int64_t i = 0, size = size_; i < size; ++i) tile[i] = values_[i];
    output_.write(channels, tile);
  }

  const ConvolveArgs& args_;
  Constants constants_;
  Places output_, residual_;
  int size_ = 0;
  alignas(64) float values_[kTileSums];
  // Holds a residual or an output, in its own type. Lanes past a panel's channels are computed too.
  union {
    float floats_[kTileSums] = {};
    std::byte bytes_[kTileSums];
    c10::Half halves_[kTileSums];
    c10::BFloat16 bfloats_[kTileSums];
  };
};

}  // namespace highway_ext::int8::cpu
