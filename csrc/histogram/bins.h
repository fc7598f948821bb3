// Counting a row in bins, and matching it from those counts.
//
// A row is counted in *slots*: one for what lies below its range (so -infinity), one for the low
// end itself, one for each bin, and one for what lies above. The low end is apart because it is
// often half the row, as ReLU's zero is, and would otherwise be smeared over the first bin.
#pragma once

#include "histogram/gaps.h"
#include "histogram/rows.h"

namespace highway_ext::histogram {

inline constexpr int kBelowSlot = 0, kLowSlot = 1, kFirstBinSlot = 2;

HIGHWAY_INLINE int slot_count(const BinRule& rule) { return rule.bins + 3; }

// The slot of an 8-bit value, under a rule that has a slot for each. `Bins` is for the other rules.
HIGHWAY_INLINE int slot_of_level(const BinRule& rule, float value) {
  return kLowSlot + static_cast<int>(value - static_cast<float>(rule.low));
}

template <typename Real>
struct Place {
  int slot;
  Real share;  // of the slot's samples that are taken to be at most this one
};

// Equal bins over a finite range, with exact edges.
class Edges {
 public:
  HIGHWAY_INLINE Edges(int bins, double low, double high) : bins_(bins), low_(low), high_(high) {
    // A power of two that keeps the width, its multiples and its inverse in range.
    const double width = high - low;
    scale_ = width > 0x1p900 ? 0x1p-200 : width < 0x1p-900 ? 0x1p200 : 1;
    origin_ = unfused_product(low, scale_);
    width_ = unfused_product(high, scale_) - origin_;
    inverse_ = 1 / width_;
  }

  HIGHWAY_INLINE bool surround(double value) const { return value > low_ && value < high_; }

  HIGHWAY_INLINE Place<double> place_of(double value) const {
    if (value <= low_) return {value < low_ ? kBelowSlot : kLowSlot, 1};
    if (value >= high_) return {kFirstBinSlot + (value > high_ ? bins_ : bins_ - 1), 1};
    // The inverse only guesses the bin. Products settle it, and those are exact on an edge.
    const double scaled = unfused_product(unfused_product(value, scale_) - origin_, bins_);
    double bin = rint(unfused_product(scaled, inverse_));
    if (unfused_product(bin, width_) > scaled || bin == bins_) bin -= 1;
    const double share = unfused_product(scaled, inverse_) - bin;
    return {kFirstBinSlot + static_cast<int>(bin), share > 0 ? share : 0};
  }

 private:
  int bins_;
  double low_, high_, scale_, origin_, width_, inverse_;
};

// Finds a float's bin in float arithmetic, unless it is too near an edge for that.
struct NarrowBins {
  float low;  // These two are NaN if a float cannot do the job.
  float scale;
  float step;  // from one edge to the next, or NaN unless every edge is a float

  HIGHWAY_INLINE static NarrowBins of(int bins, double low, double high) {
    const double width = high - low;
    const auto narrow_low = static_cast<float>(low);
    const float step = static_cast<float>(width) / static_cast<float>(bins);
    // What this sum does not round is a multiple of the spacing of floats at the further end.
    const float far = 4 * static_cast<float>(high > -low ? high : -low);
    const bool are_floats = far + narrow_low - far == narrow_low && far + step - far == step &&
                            static_cast<double>(step) * bins == width;
    return {narrow_low == low ? narrow_low : NAN,
            width > 0x1p-90 && width < 0x1p90 ? static_cast<float>(bins / width) : NAN,
            are_floats ? step : NAN};
  }

  // How far from the middle of a bin a position is sure. It is rounded three times, each by at most
  // 2^-24 of the number of bins.
  HIGHWAY_INLINE static float clearance_for(int bins) {
    return 0.5F - unfused_product(static_cast<float>(bins), 0x1p-22F);
  }

  HIGHWAY_INLINE float position_of(float value) const {
    return unfused_product(value - low, scale);
  }

  HIGHWAY_INLINE bool may_cover(float value, float bins) const {
    return value >= low && !(position_of(value) >= bins);
  }

  // Returns whether `position` is sure, for a value that lies in the range or is not finite. With
  // kCoarse, so is that of one that lies exactly on an edge, as many 16-bit values do.
  template <bool kCoarse = false>
  HIGHWAY_INLINE bool find(float value, float bins, float clearance, float& position) const {
    position = position_of(value);
    bool is_on_edge = false;
    if constexpr (kCoarse) {
      constexpr float kRounding = 0x1.8p23F;
      const float edge = position + kRounding - kRounding;
      is_on_edge = fmaf(edge, step, low) == value && fabsf(edge) < bins;
      position = is_on_edge ? fmaxf(position, edge) : position;
    }
    // The low end goes to the middle of the slot before the first bin, whose ramp is flat.
    if (value == low) position = -0.5F;
    return is_on_edge || fabsf(place_at(position).share - 0.5F) < clearance;
  }

  // A second look at a position that `find` was not sure of: its error is relative to itself.
  HIGHWAY_INLINE static bool is_clear_of_edges(float position) {
    const float edge = position + 0x1p23F - 0x1p23F;
    return fabsf(position - edge) > unfused_product(position, 0x1.9p-23F);
  }

  HIGHWAY_INLINE static Place<float> place_at(float position) {
#ifdef __CUDA_ARCH__
    // Both are quicker than a cast. A multiple of the least denormal has its factor as its bits.
    constexpr float kShift = 0x1p23F + kFirstBinSlot, kLeast = 0x1p-149F;
    float slot = 0;
    asm("fma.rm.f32 %0, %1, %2, %3;"
        : "=f"(slot)
        : "f"(position), "f"(kLeast), "f"(kFirstBinSlot * kLeast));
    return {__float_as_int(slot), position - (__fadd_rd(position, kShift) - kShift)};
#else
    const int bin = position >= 0 && position < kMaxBins ? static_cast<int>(position) : -1;
    return {kFirstBinSlot + bin, position - static_cast<float>(bin)};
#endif
  }
};

// A row's bins.
class Bins {
 public:
  // The extremes count only if the rule gives no range.
  HIGHWAY_INLINE Bins(const BinRule& rule, double lowest, double highest)
      : bins_(rule.bins),
        // Adding zero turns -0 into 0, so that it does not matter which of them was seen first.
        low_((rule.given          ? rule.low
              : lowest <= highest ? lowest
                                  : 0) +
             0.0),
        high_((rule.given          ? rule.high
               : lowest <= highest ? highest
                                   : 0) +
              0.0),
        edges_(bins_, low_, high_),
        narrow_(NarrowBins::of(bins_, low_, high_)),
        clearance_(NarrowBins::clearance_for(bins_)) {}

  HIGHWAY_INLINE double low() const { return low_; }
  HIGHWAY_INLINE double high() const { return high_; }
  HIGHWAY_INLINE const NarrowBins& narrow() const { return narrow_; }

  HIGHWAY_INLINE Place<double> place_of(double value) const { return edges_.place_of(value); }

  HIGHWAY_INLINE Place<float> place_of(float value) const {
    const auto bins = static_cast<float>(bins_);
    float position = 0;
    if (narrow_.may_cover(value, bins) && narrow_.find(value, bins, clearance_, position)) {
      return NarrowBins::place_at(position);
    }
    return place_exactly(bins_, low_, high_, value, narrow_.position_of(value));
  }

  // The same, more slowly, for `Bins` that lie in memory anyway.
  HIGHWAY_INLINE Place<float> place_by_edges(float value) const {
    return narrowed(edges_, value, narrow_.position_of(value));
  }

 private:
  // It takes numbers, so that a kernel's `Bins` can stay in registers.
  static HIGHWAY_OUT_OF_LINE Place<float> place_exactly(int bins, double low, double high,
                                                        float value, float position) {
    return narrowed(Edges(bins, low, high), value, position);
  }

  HIGHWAY_INLINE static Place<float> narrowed(const Edges& edges, float value, float position) {
    const Place<double> place = edges.place_of(value);
    if (!edges.surround(value) || position != position) {
      return {place.slot, static_cast<float>(place.share)};
    }
    // The share is still the float's, so that it rises steadily from one value to the next.
    return {place.slot,
            clamp(position - static_cast<float>(place.slot - kFirstBinSlot), 0.0F, 1.0F)};
  }

  int bins_;
  double low_, high_;
  Edges edges_;
  NarrowBins narrow_;
  float clearance_;
};

// Calls visit(slot) for each of the batch's samples that takes part.
template <typename Real, typename Visit>
HIGHWAY_INLINE void for_each_slot(const BinRule& rule, const Bins& bins, const Batch<Real>& batch,
                                  Visit visit) {
  if (std::is_same_v<Real, float> && rule.levels) {
    HIGHWAY_UNROLL
    for (int i = 0; i < kBatchSize; ++i) {
      if (batch.takes_part(i)) visit(slot_of_level(rule, static_cast<float>(batch.values[i])));
    }
    return;
  }
  HIGHWAY_UNROLL
  for (int i = 0; i < kBatchSize; ++i) {
    if (batch.takes_part(i)) visit(bins.place_of(batch.values[i]).slot);
  }
}

// The functions below take `running`: for each slot, the count of samples in it and before it.

// Stores entry `index`, from 0 to bins, of a row's results.
HIGHWAY_INLINE void store_tally(const Tally& tally, const BinRule& rule, int64_t row, int index,
                                const uint32_t* running) {
  if (tally.cumulative != nullptr) {
    // Infinities are taken to lie at the ends, so that the other samples keep their quantiles.
    tally.cumulative[row * (rule.bins + 1) + index] =
        running[index < rule.bins ? kLowSlot + index : slot_count(rule) - 1];
  } else if (index < rule.bins) {
    tally.counts[row * rule.bins + index] =
        running[kFirstBinSlot + index] - running[index == 0 ? kBelowSlot : kLowSlot + index];
  }
}

// Stores a row's low and high. If a reference holds only infinities, they are its low and high, so
// that matching to it gives no finite value.
HIGHWAY_INLINE void store_summary(const Tally& tally, const BinRule& rule, int64_t row,
                                  const Bins& bins, const uint32_t* running) {
  const uint32_t below = running[kBelowSlot], count = running[slot_count(rule) - 1];
  const bool infinite =
      tally.cumulative != nullptr && count > 0 && running[slot_count(rule) - 2] == below;
  tally.summary[2 * row] = !infinite ? bins.low() : below > 0 ? -kInfinity : kInfinity;
  tally.summary[2 * row + 1] = !infinite ? bins.high() : below < count ? kInfinity : -kInfinity;
}

// Whether samples go through the ramps in float arithmetic.
HIGHWAY_INLINE bool has_narrow_ramps(const MatchArgs& args, const BinRule& rule) {
  return !is_wide(args.input.values.type) && !is_wide(args.output.type) && !rule.levels;
}

// Makes a row's ramps in two steps: `ramp_of` for every slot, and then `add_slopes` for every slot.
// kInline is for floating samples with narrow ramps, and a reference whose form the compiler knows.
template <bool kInline = false>
class RampMaker {
 public:
  HIGHWAY_INLINE RampMaker(const MatchArgs& args, const BinRule& rule, const Quantiles& quantiles,
                           const uint32_t* running)
      : args_(args),
        rule_(rule),
        quantiles_(quantiles),
        running_(running),
        count_(running[slot_count(rule) - 1]) {}

  HIGHWAY_INLINE Ramp ramp_of(int slot) const {
    if (quantiles_.empty() || count_ == 0) return {};
    // Out of line, each slot starts its search at another edge, so the first loads fetch the whole
    // table at once.
    const uint32_t rank = running_[slot];
    return Ramp::flat(
        kInline ? BinnedReference::locate(quantiles_, rule_.bins, rank, count_, /*split=*/false, 0)
                : BinnedReference::at(quantiles_, rule_.bins, rank, count_, /*split=*/false, slot));
  }

  // It reads only the `top` and the `edge` of the ramp before, which it leaves as they are. Without
  // kJumps, it does nothing for a ramp that would jump over a gap, and returns false.
  template <bool kJumps = true>
  HIGHWAY_INLINE bool add_slopes(const Bins& bins, Ramp* ramps, int slot) const {
    Slopes slopes{0, 0, 0};
    double foot = 0;
    // A bin that can hold only one integer gives its exact rank, so its ramp stays flat.
    const bool is_exact =
        !kInline && is_integer(args_.input.values.type) && bins.high() - bins.low() <= rule_.bins;
    if (slot >= kFirstBinSlot && slot < kFirstBinSlot + rule_.bins && !is_exact &&
        running_[slot] != running_[slot - 1]) {
      const Ramp* pair = ramps + slot - 1;
      foot = pair[0].top;
      const uint32_t* running = running_ + slot - 1;
      const bool is_near = pair[1].edge <= pair[0].edge + 1;
      if (!kJumps && !is_near && BinnedReference::has_gap(quantiles_, rule_.bins, pair))
        return false;
      slopes = !kJumps || is_near ? Slopes::straight(foot, pair[1].top)
               : kInline
                   ? BinnedReference::find_slopes(quantiles_, rule_.bins, pair, running, count_)
                   : BinnedReference::slopes(quantiles_, rule_.bins, pair, running, count_);
    }
    if (kInline || has_narrow_ramps(args_, rule_)) {
      ramps[slot].narrow = NarrowRamp::of(foot, ramps[slot].top, slopes);
    } else {
      ramps[slot].set(slopes);
    }
    return true;
  }

 private:
  const MatchArgs& args_;
  const BinRule& rule_;
  Quantiles quantiles_;
  const uint32_t* running_;
  uint32_t count_;
};

// What a row's samples are matched to. Unless ties are split, that needs each slot's ramp.
class BinMatcher {
 public:
  HIGHWAY_INLINE BinMatcher(const MatchArgs& args, const BinRule& rule, int64_t row,
                            const uint32_t* running)
      : args_(args),
        rule_(rule),
        quantiles_(args, row),
        writer_(args, row),
        row_(row),
        running_(running),
        count_(running[slot_count(rule) - 1]) {}

  // Whether `write_by_rank` applies. Otherwise `write_by_ramp` does.
  HIGHWAY_INLINE bool splits() const { return args_.split && !quantiles_.empty(); }

  template <typename Real>
  HIGHWAY_INLINE void write_by_rank(const Bins& bins, const Batch<Real>& batch) const {
    write(batch, [&](Real value, uint32_t position) {
      return by_rank(bins.place_of(value).slot, position);
    });
  }

  // The rarer cases are chosen once for a batch, so that the usual one pays nothing for each
  // sample.
  template <typename Real>
  HIGHWAY_INLINE void write_by_ramp(const Bins& bins, const Ramp* ramps,
                                    const Batch<Real>& batch) const {
    constexpr bool kFloats = std::is_same_v<Real, float>;  // Levels are never read as doubles.
    if constexpr (kFloats) {
      if (rule_.levels || quantiles_.empty()) {
        return write(batch, [&](float value, uint32_t) { return by_level(ramps, value); });
      }
      if (has_narrow_ramps(args_, rule_)) {
        return write(batch, [&](float value, uint32_t) {
          const Place<float> place = bins.place_of(value);
          return ramps[place.slot].at(place.share);
        });
      }
    }
    write(batch, [&](Real value, uint32_t) -> double {
      if (!kFloats && quantiles_.empty()) return value;
      const auto place = bins.place_of(value);
      return ramps[place.slot].at(static_cast<double>(place.share));
    });
  }

  // What an 8-bit value is matched to. With an empty reference, any value stays as it is.
  HIGHWAY_INLINE double by_level(const Ramp* ramps, float value) const {
    return quantiles_.empty() ? value : ramps[slot_of_level(rule_, value)].top;
  }

 private:
  // The results have the type that `match` returns.
  template <typename Real, typename Match>
  HIGHWAY_INLINE void write(const Batch<Real>& batch, Match match) const {
    using Result = decltype(match(Real{}, 0));
    const auto strength = static_cast<Result>(args_.strength_of(row_));
    Result results[kBatchSize];
    HIGHWAY_UNROLL
    for (int i = 0; i < kBatchSize; ++i) {
      results[i] = batch.values[i];
      if (!batch.takes_part(i)) continue;
      results[i] = finished(args_, strength, results[i], match(batch.values[i], batch.position(i)));
    }
    writer_.write(batch.first, batch.step, (1U << batch.size) - 1, results);
  }

  HIGHWAY_INLINE double by_rank(int slot, uint32_t position) const {
    const uint32_t below = slot > 0 ? running_[slot - 1] : 0;
    const uint32_t rank = below + 1 + PositionHash::below(running_[slot] - below, position);
    return BinnedReference::at(quantiles_, rule_.bins, rank, count_, /*split=*/true, 0).value;
  }

  const MatchArgs& args_;
  const BinRule& rule_;
  Quantiles quantiles_;
  RowWriter writer_;
  int64_t row_;
  const uint32_t* running_;
  uint32_t count_;
};

// The running sums of a row of counts, which may be fractional. One that is not positive and finite
// counts as zero. They are added in order, and scaled down if they could overflow.
HIGHWAY_INLINE void accumulate_row(const double* counts, int64_t bins, double* cumulative) {
  double scale = 1;
  for (int64_t bin = 0; bin < bins; ++bin) {
    if (counts[bin] > 0x1p900 && is_finite(counts[bin])) scale = 0x1p-200;
  }
  double sum = cumulative[0] = 0;
  for (int64_t bin = 0; bin < bins; ++bin) {
    if (counts[bin] > 0 && is_finite(counts[bin])) sum += unfused_product(counts[bin], scale);
    cumulative[bin + 1] = sum;
  }
}

}  // namespace highway_ext::histogram
