// Keeps the binned mode's results within a bin of the reference's values.
//
// The samples in a slot of the input go to a *ramp* of values, from the top of the slot before to
// its own. Where the reference has a *gap*, one or more empty bins, the ramp jumps over it. The
// search for gaps is made once for each slot, so that a sample needs no search.
#pragma once

#include <cfloat>

#include "histogram/quantiles.h"

namespace highway_ext::histogram {

// How a ramp rises. One that jumps is two straight pieces, which start at its foot and at its top.
struct Slopes {
  double upper;  // for each unit of share. Its sign bit is set if there is a jump.
  double lower;
  float cut;  // the share at which it jumps

  HIGHWAY_INLINE static Slopes jumping(float cut, double lower, double upper) {
    return {-upper, lower, cut};
  }

  HIGHWAY_INLINE static Slopes straight(double foot, double top) {
    const double rise = top - foot;
    if (!is_finite(rise)) return jumping(foot == -kInfinity ? 1 : 0, 0, 0);
    // Rounding must not take it below its foot.
    return {fabs(top - rise < foot ? unfused_product(rise, 1 - 0x1p-52) : rise), 0, 0};
  }
};

// Most samples read only the first two, in one load.
struct alignas(16) Ramp {
  double top = 0;
  double upper = 0;  // These three are the Slopes.
  double lower = 0;
  float cut = 0;
  uint32_t edge = 0;  // of the reference: the first that is not below the top

  HIGHWAY_INLINE static Ramp flat(const Located& top) { return {top.value, 0, 0, 0, top.edge}; }

  HIGHWAY_INLINE void set(const Slopes& slopes) {
    upper = slopes.upper, lower = slopes.lower, cut = slopes.cut;
  }

  // Returns the value at `share`. The ramp starts at the top of the one before it in memory.
  HIGHWAY_INLINE double at(double share) const {
    const double point = top - unfused_product(fabs(upper), 1 - share);
    if (bit_cast<int64_t>(upper) >= 0 || share >= cut) return point;
    return this[-1].top + unfused_product(lower, share);
  }
};

// A row of the reference, which is not empty, in equal bins. One that has samples has no bins of
// its own, and is cut into twice as many as the input: its results may then lie in an empty one.
class BinnedReference {
 public:
  // As Quantiles::at. With no `input_bins`, the result is that of the exact mode.
  static HIGHWAY_OUT_OF_LINE Located at(Quantiles quantiles, int input_bins, uint32_t rank,
                                        uint32_t count, bool split, uint32_t probe) {
    if (!quantiles.has_samples()) return quantiles.among_bins(rank, count, split, probe);
    double known[1];
    if (split && quantiles.read_off({rank}, count, /*split=*/true, known) != 0)
      return {known[0], 0};
    const double value = quantiles.between_samples(rank, count, split);
    if (input_bins == 0) return {value, 0};
    return BinnedReference(quantiles, input_bins).near_sample(value, rank, count, split);
  }

  // The slopes of a slot that holds the ranks above `running[0]`, up to `running[1]`, of `count`.
  // `ramps` are those of the slot before and of this one. Several gaps are jumped as one.
  static HIGHWAY_OUT_OF_LINE Slopes slopes(Quantiles quantiles, int input_bins, const Ramp* ramps,
                                           const uint32_t* running, uint32_t count) {
    return BinnedReference(quantiles, input_bins).find_slopes(ramps, running, count);
  }

 private:
  HIGHWAY_INLINE BinnedReference(const Quantiles& quantiles, int input_bins)
      : quantiles_(quantiles),
        bins_(quantiles.has_samples() ? 2 * input_bins : quantiles.bins()),
        range_(quantiles.has_samples() ? finite_extremes() : quantiles.range()),
        half_width_(half_distance(range_.low, range_.high) / bins_) {}

  HIGHWAY_INLINE Interval finite_extremes() const {
    const uint32_t last = quantiles_.sample_count() - 1;
    Interval extremes{quantiles_.sample(0), quantiles_.sample(last)};
    if (extremes.low == -kInfinity) {
      extremes.low = quantiles_.sample(clamp(quantiles_.samples_up_to(-kInfinity), 0U, last));
    }
    if (extremes.high == kInfinity) {
      extremes.high = quantiles_.sample(clamp(quantiles_.samples_up_to(DBL_MAX), 1U, last + 1) - 1);
    }
    return extremes;
  }

  // `edge` may be fractional.
  HIGHWAY_INLINE double value_at(double edge) const {
    const double half = unfused_product(half_width_, edge);
    return range_.low + half + half;
  }

  HIGHWAY_INLINE double running_at(uint32_t edge) const {
    if (!quantiles_.has_samples()) return quantiles_.running(edge);
    return quantiles_.samples_up_to(value_at(edge));
  }

  // Clamps an interpolated value to within one bin of the sample at its quantile. With integers it
  // becomes that sample, since rounding would take it further off.
  HIGHWAY_INLINE Located near_sample(double value, uint32_t rank, uint32_t count,
                                     bool split) const {
    const uint64_t samples = quantiles_.sample_count();
    const uint64_t reached = rank * samples, back = split ? (samples + 1) / 2 : 1;
    const double sample = quantiles_.sample(rank > 0 ? (reached - back) / count : 0);
    const double width = half_width_ > 0 && !quantiles_.whole() ? half_width_ + half_width_ : 0;
    value = clamp(value, sample - width, sample + width);
    const double edge = ceil(half_distance(range_.low, value) / half_width_);
    return {value, edge > 0 ? static_cast<uint32_t>(edge < bins_ ? edge : bins_) : 0};
  }

  // Walks from `edge` towards `end`, and stops there or ahead of the first empty bin.
  HIGHWAY_INLINE uint32_t walk(uint32_t edge, uint32_t end, int direction) const {
    double running = running_at(edge);
    HIGHWAY_NO_UNROLL
    for (; edge != end; edge += direction) {
      const double next = running_at(edge + direction);
      if (next == running) break;
      running = next;
    }
    return edge;
  }

  HIGHWAY_INLINE Slopes find_slopes(const Ramp* ramps, const uint32_t* running,
                                    uint32_t count) const {
    const double foot = ramps[0].top, top = ramps[1].top;
    const uint32_t start = walk(ramps[0].edge, ramps[1].edge - 1, 1);
    if (start == ramps[1].edge - 1) return Slopes::straight(foot, top);
    const uint32_t end = walk(ramps[1].edge - 1, start, -1);

    // Each side gets the share of the samples that the reference gives it.
    const double total =
        quantiles_.has_samples() ? quantiles_.sample_count() : quantiles_.running(bins_);
    const double ahead = unfused_product(running_at(start + (end - start) / 2), count) -
                         unfused_product(total, running[0]);
    const double share = ahead / unfused_product(total, running[1] - running[0]);
    const float cut = share > 0 ? static_cast<float>(share < 1 ? share : 1) : 0;

    // The ramp keeps this share of a bin clear of the gap, so that rounding cannot reach it.
    const double margin = quantiles_.whole() ? 0.5 : 0x1p-6;
    const auto slope = [](double rise, double shares) {
      return rise > 0 && is_finite(rise / shares) ? rise / shares : 0;
    };
    return Slopes::jumping(cut, slope(value_at(start - margin) - foot, cut),
                           slope(top - value_at(end + margin), 1.0 - cut));
  }

  Quantiles quantiles_;
  uint32_t bins_;
  Interval range_;
  double half_width_;  // of a bin
};

}  // namespace highway_ext::histogram
