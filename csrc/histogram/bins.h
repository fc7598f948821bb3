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

// The finite extremes of some samples.
template <typename Real>
struct Extremes {
  Real low = kInfinity;
  Real high = -kInfinity;

  HIGHWAY_INLINE void include(const Extremes& other) {
    low = other.low < low ? other.low : low;
    high = other.high > high ? other.high : high;
  }

  HIGHWAY_INLINE void include_finite(const Batch<Real>& batch) {
    HIGHWAY_UNROLL
    for (int i = 0; i < kBatchSize; ++i) {
      const Real value = batch.values[i];
      if (batch.takes_part(i) && value - value == 0) include({value, value});
    }
  }
};

struct Place {
  int slot;
  double share;  // of the slot's samples that are taken to be at most this one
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

  HIGHWAY_INLINE Place place_of(double value) const {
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

// A row's bins. A float finds its own in float arithmetic, unless it is too near an edge for that.
class Bins {
 public:
  // The extremes count only if the rule gives no range.
  HIGHWAY_INLINE Bins(const BinRule& rule, double lowest, double highest)
      : bins_(rule.bins),
        levels_(rule.levels),
        // Adding zero turns -0 into 0, so that it does not matter which of them was seen first.
        low_((rule.given          ? rule.low
              : lowest <= highest ? lowest
                                  : 0) +
             0.0),
        high_((rule.given          ? rule.high
               : lowest <= highest ? highest
                                   : 0) +
              0.0),
        edges_(bins_, low_, high_) {
    const double width = high_ - low_;
    float_low_ = static_cast<float>(low_) == low_ ? static_cast<float>(low_) : NAN;
    float_scale_ = width > 0x1p-90 && width < 0x1p90 ? static_cast<float>(bins_ / width) : NAN;
    // A position is rounded three times, each by at most 2^-24 of the number of bins.
    clearance_ = 0.5F - unfused_product(static_cast<float>(bins_), 0x1p-22F);
  }

  HIGHWAY_INLINE double low() const { return low_; }
  HIGHWAY_INLINE double high() const { return high_; }

  HIGHWAY_INLINE Place place_of(double value) const { return edges_.place_of(value); }

  HIGHWAY_INLINE Place place_of(float value) const {
    if (levels_) return {kLowSlot + static_cast<int>(value - float_low_), 1};
    const float position = unfused_product(value - float_low_, float_scale_);
    const bool inside = position > 0 && position < static_cast<float>(bins_);
    const int bin = inside ? static_cast<int>(position) : 0;
    const float share = position - static_cast<float>(bin);
    const bool at_low = value == float_low_;
    if (at_low || (inside && fabsf(share - 0.5F) < clearance_)) {
      return {at_low ? kLowSlot : kFirstBinSlot + bin, at_low ? 1 : share};
    }
    return place_with_care(bins_, low_, high_, value, position);
  }

 private:
  static HIGHWAY_OUT_OF_LINE Place place_with_care(int bins, double low, double high, float value,
                                                   float position) {
    const Place place = Edges(bins, low, high).place_of(value);
    if (value <= low || value >= high || position != position) return place;
    // The share is still the float's, so that it rises steadily from one value to the next.
    const float share = position - static_cast<float>(place.slot - kFirstBinSlot);
    return {place.slot, share < 0 ? 0 : share > 1 ? 1 : share};
  }

  int bins_;
  bool levels_;
  double low_, high_;
  Edges edges_;
  float float_low_, float_scale_;  // NaN if a float cannot do the job
  float clearance_;                // from the middle of a bin, within which a position is sure
};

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

// Stores a row's low and high. A reference with only infinities has those, so as to give no other.
HIGHWAY_INLINE void store_summary(const Tally& tally, const BinRule& rule, int64_t row,
                                  const Bins& bins, const uint32_t* running) {
  const uint32_t below = running[kBelowSlot], count = running[slot_count(rule) - 1];
  const bool infinite =
      tally.cumulative != nullptr && count > 0 && running[slot_count(rule) - 2] == below;
  tally.summary[2 * row] = !infinite ? bins.low() : below > 0 ? -kInfinity : kInfinity;
  tally.summary[2 * row + 1] = !infinite ? bins.high() : below < count ? kInfinity : -kInfinity;
}

// What a row's samples are matched to. Unless ties are split, that needs each slot's ramp, which is
// made in two steps: `ramp_of` for every slot, and then `add_slopes`.
class BinMatcher {
 public:
  HIGHWAY_INLINE BinMatcher(const MatchArgs& args, const BinRule& rule, int64_t row,
                            const uint32_t* running)
      : args_(args),
        rule_(rule),
        quantiles_(args, row),
        writer_(args, row),
        running_(running),
        count_(running[slot_count(rule) - 1]) {}

  HIGHWAY_INLINE bool lacks_reference() const { return quantiles_.empty() && count_ > 0; }

  HIGHWAY_INLINE Ramp ramp_of(int slot) const {
    if (quantiles_.empty() || count_ == 0) return {};
    // Slots that begin their searches apart fetch the whole table in one trip to memory.
    return Ramp::flat(BinnedReference::at(quantiles_, rule_.levels ? 0 : rule_.bins, running_[slot],
                                          count_, /*split=*/false, /*probe=*/slot));
  }

  // For a slot that is a bin. The other slots' samples are all at the top.
  HIGHWAY_INLINE void add_slopes(const Bins& bins, Ramp* ramps, int slot) const {
    if (running_[slot] == running_[slot - 1]) return;
    // A bin that holds one integer knows that value's rank.
    if (is_integer(args_.input.values.type) && bins.high() - bins.low() <= rule_.bins) return;
    const Ramp* pair = ramps + slot - 1;
    ramps[slot].set(
        pair[1].edge > pair[0].edge + 1
            ? BinnedReference::slopes(quantiles_, rule_.bins, pair, running_ + slot - 1, count_)
            : Slopes::straight(pair[0].top, pair[1].top));
  }

  template <bool kSplit, typename Real>
  HIGHWAY_INLINE double match(const Bins& bins, const Ramp* ramps, Real value,
                              uint32_t position) const {
    double matched = value;
    if (!quantiles_.empty()) {
      const auto [slot, share] = bins.place_of(value);
      matched = kSplit ? by_rank(slot, position) : ramps[slot].at(share);
    }
    return finished(args_, value, matched);
  }

  template <bool kSplit, typename Real>
  HIGHWAY_INLINE void write(const Bins& bins, const Ramp* ramps, const Batch<Real>& batch) const {
    HIGHWAY_UNROLL
    for (int i = 0; i < kBatchSize; ++i) {
      if (i >= batch.size) break;
      const Real value = batch.values[i];
      const uint32_t position = batch.position(i);
      writer_.write(position,
                    batch.takes_part(i) ? match<kSplit>(bins, ramps, value, position) : value);
    }
  }

 private:
  HIGHWAY_INLINE double by_rank(int slot, uint32_t position) const {
    const uint32_t below = slot > 0 ? running_[slot - 1] : 0;
    const uint32_t rank = below + 1 + PositionHash::below(running_[slot] - below, position);
    double value[1];
    if (quantiles_.read_off({rank}, count_, /*split=*/true, value) != 0) return value[0];
    return BinnedReference::at(quantiles_, rule_.bins, rank, count_, /*split=*/true, 0).value;
  }

  const MatchArgs& args_;
  const BinRule& rule_;
  Quantiles quantiles_;
  RowWriter writer_;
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
