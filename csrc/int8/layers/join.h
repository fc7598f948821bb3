// The pointwise layers, which JoinArgs describes.
//
// An item is one run of channels in several pixels of one image. So it finds its piece, and works
// out its channels' factors, once for all of them, and has that many loads in flight.
#pragma once

#include "int8/layers/coding.h"
#include "int8/layers/indices.h"

namespace highway_ext::int8::layers {

HIGHWAY_INLINE float float_of(ChannelFloats floats, int64_t index) {
  const std::byte* place = floats.data + index * size_of(floats.type);
  if (floats.type == Element::kFloat32) return float_at<Element::kFloat32>(Run<4>::load(place), 0);
  return floats.type == Element::kFloat16 ? float_at<Element::kFloat16>(Run<2>::load(place), 0)
                                          : float_at<Element::kBFloat16>(Run<2>::load(place), 0);
}

// Only a run of one can be shuffled.
template <int kRun>
class Join {
 public:
  uint32_t items;

  explicit Join(const JoinArgs& args)
      : count_(args.count),
        gate_(args.gate),
        norm_(args.norm),
        residual_{args.residual.data,
                  pitch_of(args.residual),
                  0,
                  0,
                  0,
                  {args.residual.type, args.constants.residual_zero_point}},
        writer_(args.output, args.constants),
        constants_(args.constants),
        pixels_(args.output.height * args.output.width),
        pitch_(pitch_of(args.output)),
        channels_(args.output.channels),
        groups_(args.groups),
        sets_(ceil_div(static_cast<int>(pixels_), kPixels)),
        group_channels_(channels_ / groups_),
        unit_(args.unit),
        slope_(args.slope),
        gain_(args.gain) {
    int runs = 0;
    for (int i = 0; i < count_; ++i) {
      const Piece& piece = args.pieces[i];
      sources_[i] = {
          piece.images.data, pitch_of(piece.images), runs,
          piece.first,       piece.multiplier,       {piece.images.type, piece.zero_point}};
      runs += ceil_div(piece.images.channels, kRun);
    }
    runs_ = Divisor(runs);
    items = static_cast<uint32_t>(args.output.batch) * sets_.value() * runs;
  }

  HIGHWAY_INLINE void operator()(uint32_t item) const {
    const auto run = static_cast<int>(runs_.split(item));
    const uint32_t set = sets_.split(item), image = item;
    const Source source =
        sources_[first_where(1, count_, [&](int i) { return sources_[i].first_run > run; }) - 1];
    const int within = (run - source.first_run) * kRun, channel = source.first + within;
    // The pixels of a set are far apart, so that neighbouring sets are neighbours in memory.
    const auto exists = [&](int i) { return set + i * sets_.value() < pixels_; };
    const auto pixel = [&](int i) { return image * pixels_ + set + i * sets_.value(); };
    const auto load = [&](const Source& from, int start, Run<kRun>(&runs)[kPixels]) {
      HIGHWAY_UNROLL
      for (int i = 0; i < kPixels; ++i) {
        runs[i] =
            exists(i) ? Run<kRun>::load(from.data + (pixel(i) * from.pitch + start)) : Run<kRun>{};
      }
    };

    Run<kRun> inputs[kPixels], residuals[kPixels];
    load(source, within, inputs);
    if (residual_.data) load(residual_, channel, residuals);
    float values[kPixels][kRun];
    HIGHWAY_UNROLL
    for (int c = 0; c < kRun; ++c) {
      const Line line = line_of(source.multiplier, image, smaller(channel + c, channels_ - 1));
      HIGHWAY_UNROLL
      for (int i = 0; i < kPixels; ++i) {
        values[i][c] = fmaf(source.decode(inputs[i], c), line.factor, line.shift);
      }
    }
    if (residual_.data) {
      update(
          values, [&](float value, int i, int c) __attribute__((always_inline)) {
            return add_residual(value, residual_.decode(residuals[i], c), constants_);
          });
    }
    with_curve(
        constants_.curve, [&](auto curve) __attribute__((always_inline)) {
          update(
              values, [&](float value, int, int) __attribute__((always_inline)) {
                return to_output_units(curve(value, slope_), gain_, constants_);
              });
        });
    const auto shuffled = group_channels_.divide(channel);
    const int target = kRun > 1 ? channel : shuffled.remainder * groups_ + shuffled.quotient;
    writer_.write_all(values, exists, [&](int i) { return pixel(i) * pitch_ + target; });
  }

 private:
  static constexpr int kPixels = 8;

  struct Source {
    const std::byte* data;
    uint32_t pitch;
    int first_run, first;
    float multiplier;
    Decoder decode;
  };

  struct Line {
    float factor, shift;
  };

  HIGHWAY_INLINE Line line_of(float multiplier, uint32_t image, int channel) const {
    if (gate_.data) {
      const float gate = float_of({gate_.data, gate_.type}, gate_.index(image, channel, 0, 0));
      return {unfused_product(multiplier, gate), -0.0F};
    }
    if (!norm_.mean.data) return {multiplier, -0.0F};  // Adding -0 changes no value.
    const float weight = norm_.weight.data ? float_of(norm_.weight, channel) : 1;
    const float bias = norm_.bias.data ? float_of(norm_.bias, channel) : 0;
    const float mean = float_of(norm_.mean, channel);
    const float gain = weight / sqrtf(float_of(norm_.variance, channel) + norm_.epsilon);
    return {unfused_product(multiplier, gain), fmaf(-mean, gain, bias) / unit_};
  }

  template <typename Function>
  HIGHWAY_INLINE static void update(float (&values)[kPixels][kRun], const Function& function) {
    HIGHWAY_UNROLL
    for (int i = 0; i < kPixels; ++i) {
      HIGHWAY_UNROLL
      for (int c = 0; c < kRun; ++c) values[i][c] = function(values[i][c], i, c);
    }
  }

  Source sources_[kMaxPieces]{};
  int count_;
  TypedImages gate_;
  BatchNorm norm_;
  Source residual_;
  Writer writer_;
  Constants constants_;
  uint32_t pixels_, pitch_;
  int channels_, groups_;
  Divisor runs_, sets_, group_channels_;
  float unit_, slope_, gain_;
};

}  // namespace highway_ext::int8::layers
