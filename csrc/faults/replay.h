// Computes one chain of conv/args.h with its faults. Both devices run this code.
#pragma once

#include <cmath>
#include <type_traits>

#include "common/arithmetic.h"
#include "common/floats.h"
#include "faults/args.h"

namespace highway_ext::faults {

// Walks through the corruptions in order, starting at a given position.
class Cursor {
 public:
  HIGHWAY_INLINE Cursor(Corruptions corruptions, int64_t first_position)
      : next_(corruptions.list), end_(corruptions.list + corruptions.count) {
    next_ = first_where(next_, end_,
                        [=](const Corruption* at) { return at->position >= first_position; });
    look();
  }

  HIGHWAY_INLINE bool is_clear_before(int64_t position) const { return position <= next_position_; }

  // Returns `value` with any corruption at this position. No corrupted position may be skipped.
  template <typename T>
  HIGHWAY_INLINE T visit(int64_t position, T value) {
    if (position != next_position_) return value;
    using Bits = std::conditional_t<sizeof(T) == 2, uint16_t,
                                    std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;
    const Bits bits = (*next_++)(highway_ext::bit_cast<Bits>(value));
    look();
    return bit_cast<T>(bits);
  }

 private:
  HIGHWAY_INLINE void look() { next_position_ = next_ < end_ ? next_->position : INT64_MAX; }

  const Corruption *next_, *end_;
  int64_t next_position_ = 0;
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
  // The loads of this many steps are in flight together, since their latency limits a chain.
  constexpr int kRun = 8;
  const conv::ConvolveArgs& args = replay.args;
  const Images& output = args.output;
  const int64_t plane = chain / replay.pixels();
  const auto image = static_cast<int>(plane / output.channels);
  const auto channel = static_cast<int>(plane % output.channels);
  const auto within = static_cast<int>(chain % replay.pixels());
  const Pair pixel{within / output.width, within % output.width};
  const auto in_filter = [&](int step) { return position_in_filter(args, plane, step); };
  const auto in_chain = [&](int step, StepSite at) {
    return position_in_chain(args, chain, step, at);
  };

  Operands<T> operands(args, image, channel, pixel);
  Cursor filter(replay.in_filters, in_filter(0));
  Cursor in_steps(replay.in_chains, in_chain(0, kInputOperand));
  AccType<T> sum = 0;
  for (int step = 0; step < args.steps();) {
    const int end = step + kRun;
    if (end <= args.steps() && filter.is_clear_before(in_filter(end)) &&
        in_steps.is_clear_before(in_chain(end, kInputOperand))) {
      T inputs[kRun], weights[kRun];
      HIGHWAY_UNROLL
      for (int i = 0; i < kRun; ++i) operands.take(inputs[i], weights[i]);
      HIGHWAY_UNROLL
      for (int i = 0; i < kRun; ++i) {
        sum = std::fma(to_acc(inputs[i]), to_acc(weights[i]), sum);
      }
      step = end;
      continue;
    }
    T input, weight;
    operands.take(input, weight);
    input = in_steps.visit(in_chain(step, kInputOperand), input);
    weight = in_steps.visit(in_chain(step, kWeightOperand), filter.visit(in_filter(step), weight));
    sum = std::fma(to_acc(input), to_acc(weight), sum);
    sum = in_steps.visit(in_chain(step++, kAccumulator), sum);
  }
  if (args.bias) {
    const T bias = reinterpret_cast<const T*>(args.bias)[channel];
    sum += to_acc(filter.visit(in_filter(args.steps()), bias));
  }
  reinterpret_cast<T*>(output.data)[output.index(image, channel, pixel.y, pixel.x)] =
      from_acc<T>(sum);
}

}  // namespace highway_ext::faults
