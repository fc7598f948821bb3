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
  double low_, high_;
  Edges edges_;
  float float_low_, float_scale_;  // NaN if a float cannot do the job
  float clearance_;                // from the middle of a bin, within which a position is sure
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

  HIGHWAY_INLINE bool has_no_reference() const { return quantiles_.empty(); }

  HIGHWAY_INLINE Ramp ramp_of(int slot) const {
    if (quantiles_.empty() || count_ == 0) return {};
    // Each slot starts its search at another edge, so the first loads fetch the whole table at
    // once.
    return Ramp::flat(BinnedReference::at(quantiles_, rule_.levels ? 0 : rule_.bins, running_[slot],
                                          count_, /*split=*/false, /*probe=*/slot));
  }

  // Call this only for a slot that is a bin. The other slots' ramps stay flat.
  HIGHWAY_INLINE void add_slopes(const Bins& bins, Ramp* ramps, int slot) const {
    if (running_[slot] == running_[slot - 1]) return;
    // A bin that can hold only one integer gives its exact rank, so the ramp stays flat.
    if (is_integer(args_.input.values.type) && bins.high() - bins.low() <= rule_.bins) return;
    const Ramp* pair = ramps + slot - 1;
    ramps[slot].set(
        pair[1].edge > pair[0].edge + 1
            ? BinnedReference::slopes(quantiles_, rule_.bins, pair, running_ + slot - 1, count_)
            : Slopes::straight(pair[0].top, pair[1].top));
  }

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
    constexpr bool kNarrow = std::is_same_v<Real, float>;  // Levels are never read as doubles.
    if constexpr (kNarrow) {
      if (rule_.levels || quantiles_.empty()) {
        return write(batch, [&](float value, uint32_t) { return by_level(ramps, value); });
      }
    }
    write(batch, [&](Real value, uint32_t) -> double {
      if (!kNarrow && quantiles_.empty()) return value;
      const Place place = bins.place_of(value);
      return ramps[place.slot].at(place.share);
    });
  }

  // What an 8-bit value is matched to. With an empty reference, any value stays as it is.
  HIGHWAY_INLINE double by_level(const Ramp* ramps, float value) const {
    return quantiles_.empty() ? value : ramps[slot_of_level(rule_, value)].top;
  }

 private:
  template <typename Real, typename Match>
  HIGHWAY_INLINE void write(const Batch<Real>& batch, Match match) const {
    HIGHWAY_UNROLL
    for (int i = 0; i < kBatchSize; ++i) {
      if (i >= batch.size) break;
      const Real value = batch.values[i];
      const uint32_t position = batch.position(i);
      writer_.write(position,
                    batch.takes_part(i) ? finished(args_, value, match(value, position)) : value);
    }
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
