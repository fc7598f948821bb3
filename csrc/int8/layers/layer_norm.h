// A layer norm that writes bytes. An item is one pixel.
//
// A pixel's runs are dealt out to a power of two of *lanes*. Each lane adds up its own in order,
// and then lanes add in pairs. That is what a GPU's warp does, and the CPU does the same, so the
// two round alike.
#pragma once

#include "int8/layers/coding.h"
#include "int8/layers/indices.h"

namespace highway_ext::int8::layers {

template <Element kType>
struct LayerNorm {
  using Floats = Run<kNormRun * size_of(kType)>;

  LayerNormArgs args;
  int lane_bits = bits_for(args.input.channels);
  uint32_t items = pixels_of(args.input), pitch = pitch_of(args.output);

  static int bits_for(int channels) {
    int bits = 0;
    while (bits < 5 && 2 * kNormRun << bits < channels) ++bits;
    return bits;
  }

  // Calls `use(first channel, values)` with each of the lane's runs.
  template <typename Use>
  HIGHWAY_INLINE void for_each_run(uint32_t pixel, int lane, const Use& use) const {
    const std::byte* row = args.input.data + pixel * args.input.column_stride * size_of(kType);
    for (int first = lane * kNormRun; first < args.input.channels;
         first += 2 * kNormRun << lane_bits) {
      const int second = first + (kNormRun << lane_bits);
      const bool has_second = second < args.input.channels;
      const Floats pair[2]{load(row, first), load(row, has_second ? second : first)};
      use(first, pair[0]);
      if (has_second) use(second, pair[1]);
    }
  }

  HIGHWAY_INLINE static Floats load(const std::byte* floats, int channel) {
    return Floats::load(floats + int64_t{channel} * size_of(kType));
  }

  HIGHWAY_INLINE float sum(uint32_t pixel, int lane) const {
    float total = 0;
    for_each_run(
        pixel, lane, [&](int, const Floats& run) __attribute__((always_inline)) {
          HIGHWAY_UNROLL
          for (int i = 0; i < kNormRun; ++i) total += float_at<kType>(run, i);
        });
    return total;
  }

  HIGHWAY_INLINE float squares(uint32_t pixel, int lane, float mean) const {
    float total = 0;
    for_each_run(
        pixel, lane, [&](int, const Floats& run) __attribute__((always_inline)) {
          HIGHWAY_UNROLL
          for (int i = 0; i < kNormRun; ++i) {
            const float centred = float_at<kType>(run, i) - mean;
            total = fmaf(centred, centred, total);
          }
        });
    return total;
  }

  HIGHWAY_INLINE float mean_of(float total) const {
    return total / static_cast<float>(args.input.channels);
  }

  HIGHWAY_INLINE void write(uint32_t pixel, int lane, float mean, float variance) const {
    const float factor = 1 / sqrtf(variance + args.epsilon);
    const Constants& constants = args.constants;
    for_each_run(
        pixel, lane, [&](int first, const Floats& run) __attribute__((always_inline)) {
          const Floats weights = args.weight ? load(args.weight, first) : run;
          const Floats biases = args.bias ? load(args.bias, first) : Floats{};
          Run<kNormRun> bytes{};
          HIGHWAY_UNROLL
          for (int i = 0; i < kNormRun; ++i) {
            const float normal = unfused_product(float_at<kType>(run, i) - mean, factor);
            const float value = fmaf(normal, args.weight ? float_at<kType>(weights, i) : 1,
                                     float_at<kType>(biases, i));
            const float bounded = clamp_or_low(unfused_product(value, args.multiplier),
                                               constants.low, constants.high);
            bytes.set_byte(i, rounded_byte(bounded, constants.output_zero_point));
          }
          bytes.store(args.output.data + (pixel * pitch + first));
        });
  }

  // One thread plays all the lanes.
  HIGHWAY_INLINE void operator()(uint32_t pixel) const {
    const int lanes = 1 << lane_bits;
    const auto over_lanes = [&](const auto& own) __attribute__((always_inline)) {
      float totals[kWarpSize] = {};
      for (int lane = 0; lane < lanes; ++lane) totals[lane] = own(lane);
      for (int gap = lanes / 2; gap > 0; gap /= 2) {
        for (int lane = 0; lane < gap; ++lane) totals[lane] += totals[lane + gap];
      }
      return mean_of(totals[0]);
    };
    const float mean =
        over_lanes([&](int lane) __attribute__((always_inline)) { return sum(pixel, lane); });
    const float variance = over_lanes([&](int lane) __attribute__((always_inline)) {
      return squares(pixel, lane, mean);
    });
    for (int lane = 0; lane < lanes; ++lane) write(pixel, lane, mean, variance);
  }
};

}  // namespace highway_ext::int8::layers
