// Computes one chain of conv/args.h with its faults. Both devices run this code.
#pragma once

#include <cmath>
#include <type_traits>

#include "common/arithmetic.h"
#include "common/floats.h"
#include "faults/args.h"

namespace highway_ext::faults {

template <typename T>
HIGHWAY_INLINE T corrupted_value(const Corruption& corruption, T value) {
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t,
                                  std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;
  return bit_cast<T>(corruption(highway_ext::bit_cast<Bits>(value)));
}

// The slices that hold one chain.
class OwnSlices {
 public:
  HIGHWAY_INLINE OwnSlices(const ReplayArgs& replay, int image, int64_t output)
      : list_(replay.slices), image_(image), output_(output) {
    for (int i = 0; i < replay.slice_count; ++i) {
      if (!list_[i].holds(image, output)) continue;
      if (kept_ < kMostKept) own_[kept_++] = i, rest_ = i + 1;
      end_ = i + 1, sites_ |= 1 << list_[i].site;
    }
  }

  HIGHWAY_INLINE int first() const { return kept_ > 0 ? own_[0] : -1; }

  template <typename T>
  HIGHWAY_INLINE T visit(int step, StepSite site, T value) const {
    if ((sites_ >> site & 1) == 0) return value;
    HIGHWAY_NO_UNROLL
    for (int i = 0; i < kept_ + end_ - rest_; ++i) {
      const ChainSlice& slice = list_[i < kept_ ? own_[i] : rest_ + i - kept_];
      if (slice.site == site && slice.steps.holds(step) &&
          (i < kept_ || slice.holds(image_, output_))) {
        value = corrupted_value(slice.effect, value);
      }
    }
    return value;
  }

 private:
  // Any further ones lie from `rest_` to `end_`, and are looked for at each step.
  static constexpr int kMostKept = 8;

  const ChainSlice* list_;
  int image_;
  int64_t output_;
  int own_[kMostKept]{};
  int kept_ = 0, rest_ = 0, end_ = 0, sites_ = 0;
};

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

  HIGHWAY_INLINE bool is_at(int64_t position) const { return position == next_position_; }

  // Returns `value` with the next corruption. No corrupted position may be skipped.
  template <typename T>
  HIGHWAY_INLINE T take(T value) {
    value = corrupted_value(*next_++, value);
    look();
    return value;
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
HIGHWAY_INLINE void replay_chain(const ReplayArgs& replay, int64_t number) {
  // The loads of this many steps are in flight together, since their latency limits a chain.
  constexpr int kRun = 8;
  const conv::ConvolveArgs& args = replay.args;
  const Images& output = args.output;
  const Replay own = replay.at(number);
  const int64_t chain = own.chain, plane = chain / replay.pixels();
  const auto image = static_cast<int>(plane / output.channels);
  const auto channel = static_cast<int>(plane % output.channels);
  const auto within = static_cast<int>(chain % replay.pixels());
  const Pair pixel{within / output.width, within % output.width};
  const auto in_filter = [&](int step) { return position_in_filter(args, plane, step); };
  const auto in_chain = [&](int step, StepSite at) {
    return position_in_chain(args, chain, step, at);
  };

  // Of all the replays that name a chain, that of its first slice computes it.
  const OwnSlices slices(replay, image, int64_t{channel} * replay.pixels() + within);
  if (slices.first() != own.slice) return;

  Operands<T> operands(args, image, channel, pixel);
  Cursor filter(replay.in_filters, in_filter(0));
  Cursor in_steps(replay.in_chains, in_chain(0, kInputOperand));
  const auto visit = [&](int step, StepSite site, auto value) {
    if (site == kInFilter) {
      return filter.is_at(in_filter(step)) ? filter.take(value) : slices.visit(step, site, value);
    }
    return in_steps.is_at(in_chain(step, site)) ? in_steps.take(value)
                                                : slices.visit(step, site, value);
  };
  AccType<T> sum = 0;
  for (int first = 0; first < args.steps(); first += kRun) {
    const int end = first + kRun < args.steps() ? first + kRun : args.steps();
    T inputs[kRun]{}, weights[kRun]{};
    HIGHWAY_UNROLL
    for (int i = 0; i < kRun; ++i) {
      if (first + i < end) operands.take(inputs[i], weights[i]);
    }
    if (end == first + kRun && own.slice < 0 && filter.is_clear_before(in_filter(end)) &&
        in_steps.is_clear_before(in_chain(end, kInputOperand))) {
      HIGHWAY_UNROLL
      for (int i = 0; i < kRun; ++i) sum = std::fma(to_acc(inputs[i]), to_acc(weights[i]), sum);
      continue;
    }
    HIGHWAY_NO_UNROLL
    for (int step = first; step < end; ++step) {
      const T input = visit(step, kInputOperand, inputs[0]);
      const T weight = visit(step, kWeightOperand, visit(step, kInFilter, weights[0]));
      sum = visit(step, kAccumulator, std::fma(to_acc(input), to_acc(weight), sum));
      // An index that is known only at run time would take these out of the registers.
      HIGHWAY_UNROLL
      for (int i = 1; i < kRun; ++i) inputs[i - 1] = inputs[i], weights[i - 1] = weights[i];
    }
  }
  if (args.bias) {
    sum += to_acc(visit(args.steps(), kInFilter, reinterpret_cast<const T*>(args.bias)[channel]));
  }
  reinterpret_cast<T*>(output.data)[output.index(image, channel, pixel.y, pixel.x)] =
      from_acc<T>(sum);
}

}  // namespace highway_ext::faults
