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

// A ramp in float arithmetic, for results that a float holds. Most samples read only the first two.
struct alignas(8) NarrowRamp {
  float top;
  float upper;  // These three are as in Slopes.
  float lower;
  float cut;

  // Every value lies between the roundings of the ends of its piece.
  HIGHWAY_INLINE static NarrowRamp of(double foot, double top, const Slopes& slopes) {
    const auto narrow_foot = static_cast<float>(foot), narrow_top = static_cast<float>(top);
    if (bit_cast<int64_t>(slopes.upper) < 0) {
      const float cut = slopes.cut;
      const auto end = static_cast<float>(foot + unfused_product(slopes.lower, cut));
      const auto start = static_cast<float>(top + unfused_product(slopes.upper, 1.0 - cut));
      return {narrow_top, -slope(narrow_top - start, 1 - cut), slope(end - narrow_foot, cut), cut};
    }
    if (slopes.upper == 0) return {narrow_top, 0, 0, 0};
    const float rise = narrow_top - narrow_foot;
    if (!is_finite(rise)) return {narrow_top, -0.0F, 0, narrow_foot == -INFINITY ? 1.0F : 0.0F};
    return {narrow_top, narrow_top - rise < narrow_foot ? slope(rise, 1) : fabsf(rise), 0, 0};
  }

  HIGHWAY_INLINE static bool jumps(float upper) { return bit_cast<int32_t>(upper) < 0; }
  HIGHWAY_INLINE static float below_top(float top, float upper, float share) {
    return top - unfused_product(fabsf(upper), 1 - share);
  }

  // The piece before a jump. `foot` is the top of the ramp before this one.
  HIGHWAY_INLINE float above_foot(float foot, float share) const {
    return foot + unfused_product(lower, share);
  }

  // `before` returns the foot, which only a jump needs.
  template <typename Before>
  HIGHWAY_INLINE float at(float share, Before before) const {
    if (!jumps(upper) || share >= cut) return below_top(top, upper, share);
    return above_foot(before(), share);
  }

 private:
  // It falls a little short, so that rounding cannot take a piece past its end.
  HIGHWAY_INLINE static float slope(float rise, float shares) {
    const float found = unfused_product(rise / shares, 1 - 0x1p-21F);
    return rise > 0 && is_finite(found) ? found : 0;
  }
};

// Most samples read only the first 16 bytes, in one load.
struct alignas(16) Ramp {
  struct Rises {
    double upper;
    double lower;
  };

  double top = 0;
  union {
    Rises rises = {};   // These and `cut` are the Slopes.
    NarrowRamp narrow;  // in their place, if the results are narrow
  };
  float cut = 0;
  uint32_t edge = 0;  // of the reference: the first that is not below the top

  HIGHWAY_INLINE static Ramp flat(const Located& top) {
    Ramp ramp;
    ramp.top = top.value, ramp.edge = top.edge;
    return ramp;
  }

  HIGHWAY_INLINE void set(const Slopes& slopes) {
    rises = {slopes.upper, slopes.lower}, cut = slopes.cut;
  }

  // Returns the value at `share`. The ramp starts at the top of the one before it in memory.
  HIGHWAY_INLINE double at(double share) const {
    const double point = top - unfused_product(fabs(rises.upper), 1 - share);
    if (bit_cast<int64_t>(rises.upper) >= 0 || share >= cut) return point;
    return this[-1].top + unfused_product(rises.lower, share);
  }

  HIGHWAY_INLINE float at(float share) const {
    return narrow.at(share, [&] { return this[-1].narrow.top; });
  }
};

// A row of the reference, which is not empty, in equal bins. One that has samples has no bins of
// its own, and is cut into twice as many as the input: its results may then lie in an empty one.
class BinnedReference {
 public:
  // As Quantiles::at.
  static HIGHWAY_OUT_OF_LINE Located at(Quantiles quantiles, int input_bins, uint32_t rank,
                                        uint32_t count, bool split, uint32_t probe) {
    return locate(quantiles, input_bins, rank, count, split, probe);
  }

  HIGHWAY_INLINE static Located locate(Quantiles quantiles, int input_bins, uint32_t rank,
                                       uint32_t count, bool split, uint32_t probe) {
    if (!quantiles.has_samples()) return quantiles.among_bins(rank, count, split, probe);
    double known = 0;
    if (split && quantiles.read_off(rank, count, /*split=*/true, known)) return {known, 0};
    const double value = quantiles.between_samples(rank, count, split);
    return BinnedReference(quantiles, input_bins).near_sample(value, rank, count, split);
  }

  // The slopes of a slot that holds the ranks above `running[0]`, up to `running[1]`, of `count`.
  // `ramps` are those of the slot before and of this one. Several gaps are jumped as one.
  static HIGHWAY_OUT_OF_LINE Slopes slopes(Quantiles quantiles, int input_bins, const Ramp* ramps,
                                           const uint32_t* running, uint32_t count) {
    return find_slopes(quantiles, input_bins, ramps, running, count);
  }

  HIGHWAY_INLINE static Slopes find_slopes(Quantiles quantiles, int input_bins, const Ramp* ramps,
                                           const uint32_t* running, uint32_t count) {
    return BinnedReference(quantiles, input_bins).slopes_of(ramps, running, count);
  }

  HIGHWAY_INLINE static bool has_gap(Quantiles quantiles, int input_bins, const Ramp* ramps) {
    const uint32_t end = ramps[1].edge - 1;
    return BinnedReference(quantiles, input_bins).walk(ramps[0].edge, end, 1) != end;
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

  HIGHWAY_INLINE Slopes slopes_of(const Ramp* ramps, const uint32_t* running,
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
