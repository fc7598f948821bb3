// The pointwise layers, which JoinArgs describes.
//
// An item is one run of channels in several pixels of one image. So it finds its piece, and works
// out its channels' factors, once for all of them, and has that many loads in flight.
#pragma once

#include "int8/layers/coding.h"
#include "int8/layers/indices.h"

namespace highway_ext::int8::layers {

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
        per_unit_(finite_ratio(1, args.unit)),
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
    Line lines[kRun];
    find_lines(source.multiplier, image, channel, lines);
    float values[kPixels][kRun];
    HIGHWAY_UNROLL
    for (int c = 0; c < kRun; ++c) {
      HIGHWAY_UNROLL
      for (int i = 0; i < kPixels; ++i) {
        values[i][c] = fmaf(source.decode(inputs[i], c), lines[c].factor, lines[c].shift);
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

  HIGHWAY_INLINE void find_lines(float multiplier, uint32_t image, int first,
                                 Line (&lines)[kRun]) const {
    HIGHWAY_UNROLL
    for (Line& line : lines) line = {multiplier, -0.0F};  // Adding -0 changes no value.
    if (!gate_.data && !norm_.mean) return;
    // All the loads come first, so that they are in flight together.
    float given[4][kRun];
    with_float_type(
        gate_.data ? gate_.type : norm_.type, [&](auto type) __attribute__((always_inline)) {
          const auto read = [&](const std::byte* data, int64_t step, float absent,
                                float(&floats)[kRun]) {
            constexpr Element kType = decltype(type)::value;
            HIGHWAY_UNROLL
            for (int c = 0; c < kRun; ++c) {
              const int64_t offset = smaller(first + c, channels_ - 1) * step * size_of(kType);
              floats[c] =
                  data ? float_at<kType>(Run<size_of(kType)>::load(data + offset), 0) : absent;
            }
          };
          if (gate_.data) {
            return read(gate_.data + image * gate_.batch_stride * size_of(gate_.type),
                        gate_.channel_stride, 0, given[0]);
          }
          read(norm_.mean, 1, 0, given[0]), read(norm_.variance, 1, 0, given[1]);
          read(norm_.weight, 1, 1, given[2]), read(norm_.bias, 1, 0, given[3]);
        });
    if (gate_.data) {
      HIGHWAY_UNROLL
      for (int c = 0; c < kRun; ++c) lines[c].factor = unfused_product(multiplier, given[0][c]);
      return;
    }
    HIGHWAY_UNROLL
    for (int c = 0; c < kRun; ++c) {
      const float gain = given[2][c] / sqrtf(given[1][c] + norm_.epsilon);
      lines[c] = {unfused_product(multiplier, gain),
                  unfused_product(fmaf(-given[0][c], gain, given[3][c]), per_unit_)};
    }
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
  float per_unit_, slope_, gain_;
};

}  // namespace highway_ext::int8::layers
