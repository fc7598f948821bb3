// One chain of conv/args.h, with its faults. Both devices run this code.
#pragma once

#include <cmath>
#include <type_traits>

#include "common/arithmetic.h"
#include "common/floats.h"
#include "faults/args.h"

namespace highway_ext::faults {

// Meets the strikes from some place on, in order.
class Cursor {
 public:
  HIGHWAY_INLINE Cursor(Strikes strikes, int64_t first_place)
      : next_(strikes.list), end_(strikes.list + strikes.count) {
    next_ = first_where(next_, end_, [=](const Strike* at) { return at->place >= first_place; });
    look();
  }

  HIGHWAY_INLINE bool is_clear_before(int64_t place) const { return place <= next_place_; }

  // Every place must be visited.
  template <typename T>
  HIGHWAY_INLINE T visit(int64_t place, T value) {
    if (place != next_place_) return value;
    using Bits = std::conditional_t<sizeof(T) == 2, uint16_t,
                                    std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;
    const Bits bits = (*next_++)(highway_ext::bit_cast<Bits>(value));
    look();
    return bit_cast<T>(bits);
  }

 private:
  HIGHWAY_INLINE void look() { next_place_ = next_ < end_ ? next_->place : INT64_MAX; }

  const Strike *next_, *end_;
  int64_t next_place_ = 0;
};

// Reads one chain's operands, step by step.
template <typename T>
class Operands {
 public:
  HIGHWAY_INLINE Operands(const conv::ConvolveArgs& args, int image, int channel, Pair pixel)
      : args_(args),
        image_(image),
        output_(channel),
        first_input_(channel / (args.output.channels / args.groups) * args.weight.channels),
        corner_{pixel.y * args.stride.y - args.padding.y,
                pixel.x * args.stride.x - args.padding.x} {}

  HIGHWAY_INLINE void take(T& input, T& weight) {
    const Images &images = args_.input, &filter = args_.weight;
    const int y = corner_.y + tap_.y * args_.dilation.y, x = corner_.x + tap_.x * args_.dilation.x;
    const bool exists = y >= 0 && y < images.height && x >= 0 && x < images.width;
    input = exists ? read(images, image_, first_input_ + channel_, y, x) : T{};
    weight = read(filter, output_, channel_, tap_.y, tap_.x);
    if (++tap_.x == filter.width) tap_ = {tap_.y + 1, 0};
    if (tap_.y == filter.height) tap_.y = 0, ++channel_;
  }

 private:
  HIGHWAY_INLINE static T read(const Images& images, int image, int channel, int y, int x) {
    return reinterpret_cast<const T*>(images.data)[images.index(image, channel, y, x)];
  }

  const conv::ConvolveArgs& args_;
  int image_, output_, first_input_;
  Pair corner_, tap_{0, 0};
  int channel_ = 0;
};

template <typename T>
HIGHWAY_INLINE void replay_chain(const ReplayArgs& replay, int64_t chain) {
  // Steps whose loads are in flight together. A chain is bound by their latency.
  constexpr int kRun = 8;
  const conv::ConvolveArgs& args = replay.args;
  const Images& output = args.output;
  const int64_t plane = chain / replay.pixels();
  const auto image = static_cast<int>(plane / output.channels);
  const auto channel = static_cast<int>(plane % output.channels);
  const auto within = static_cast<int>(chain % replay.pixels());
  const Pair pixel{within / output.width, within % output.width};
  const auto in_filter = [&](int step) { return place_in_filter(args, plane, step); };
  const auto in_chain = [&](int step, Moment at) { return place_in_chain(args, chain, step, at); };

  Operands<T> operands(args, image, channel, pixel);
  Cursor filter(replay.in_filters, in_filter(0));
  Cursor moments(replay.in_chains, in_chain(0, kInputOperand));
  Wide<T> sum = 0;
  for (int step = 0; step < args.steps();) {
    const int end = step + kRun;
    if (end <= args.steps() && filter.is_clear_before(in_filter(end)) &&
        moments.is_clear_before(in_chain(end, kInputOperand))) {
      T inputs[kRun], weights[kRun];
      HIGHWAY_UNROLL
      for (int i = 0; i < kRun; ++i) operands.take(inputs[i], weights[i]);
      HIGHWAY_UNROLL
      for (int i = 0; i < kRun; ++i) {
        sum = std::fma(to_wide(inputs[i]), to_wide(weights[i]), sum);
      }
      step = end;
      continue;
    }
    T input, weight;
    operands.take(input, weight);
    input = moments.visit(in_chain(step, kInputOperand), input);
    weight = moments.visit(in_chain(step, kWeightOperand), filter.visit(in_filter(step), weight));
    sum = std::fma(to_wide(input), to_wide(weight), sum);
    sum = moments.visit(in_chain(step++, kAccumulator), sum);
  }
  if (args.bias) {
    const T bias = reinterpret_cast<const T*>(args.bias)[channel];
    sum += to_wide(filter.visit(in_filter(args.steps()), bias));
  }
  reinterpret_cast<T*>(output.data)[output.index(image, channel, pixel.y, pixel.x)] =
      from_wide<T>(sum);
}

}  // namespace highway_ext::faults
