// One row of a reference, as a function from a rank in the input to a value.
#pragma once

#include "histogram/args.h"
#include "histogram/arithmetic.h"
#include "histogram/levels.h"

namespace highway_ext::histogram {

// A value, and the number of the first edge that is not below it.
struct Located {
  double value;
  uint32_t edge;
};

class Quantiles {
 public:
  HIGHWAY_INLINE Quantiles(const MatchArgs& args, int64_t input_row)
      : Quantiles(args.reference, row_for(args, input_row)) {}

  // `row` counts from the start of the table.
  HIGHWAY_INLINE Quantiles(const Reference& reference, int64_t row)
      : form_(reference.form),
        wide_(reference.wide),
        whole_(reference.whole),
        last_(static_cast<uint32_t>(reference.length - 1)),
        table_(table_of(reference, row)),
        summary_(reference.summary + 2 * row) {
    const double total = form_ == Form::kSorted ? summary_[0] : entry(last_);
    if (has_samples()) {
      // A stored reference may be damaged, and must not send a lookup out of its table.
      const double most = form_ == Form::kSorted ? last_ + 1.0 : static_cast<double>(kMaxCount);
      count_ = total >= 1 ? static_cast<uint32_t>(total < most ? total : most) : 0;
    } else {
      count_ = total > 0 && last_ > 0 ? 1 : 0;
    }
  }

  HIGHWAY_INLINE static const char* table_of(const MatchArgs& args, int64_t input_row) {
    return table_of(args.reference, row_for(args, input_row));
  }

  HIGHWAY_INLINE static const double* summary_of(const MatchArgs& args, int64_t input_row) {
    return args.reference.summary + 2 * row_for(args, input_row);
  }

  HIGHWAY_INLINE bool empty() const { return count_ == 0; }
  HIGHWAY_INLINE bool whole() const { return whole_; }

  // The value for a sample that `rank` of its row's `count` samples are less than or equal to.
  // With `split`, no two samples have the same rank.
  HIGHWAY_INLINE double at(uint32_t rank, uint32_t count, bool split) const {
    double value = 0;
    if (read_off(rank, count, split, value)) return value;
    return split ? interpolate<true>(*this, rank, count) : interpolate<false>(*this, rank, count);
  }

  // Whether `read_off` applies to an input of this many samples, and the type of its table.
  HIGHWAY_INLINE bool can_read_off(uint32_t count) const {
    return form_ == Form::kSorted && count == count_;
  }
  HIGHWAY_INLINE bool wide() const { return wide_; }

  // With as many samples as the input, a rank's value is the sample of that rank, unless that is
  // inside a run of equal ones other than the first. This reads the ranks from `first` on, kStep
  // apart, that are from 1 to `last`. It returns a bit for each that has to be interpolated
  // instead.
  template <int kStep, typename Real, int kSize>
  HIGHWAY_INLINE uint32_t read_off(uint32_t first, uint32_t last, bool split,
                                   Real (&values)[kSize]) const {
    const Real* samples = reinterpret_cast<const Real*>(table_);
    const Real lowest = samples[0];
    const Real* own = samples + (first - 1);
    // Differences, because a rank past `last` may have wrapped round.
    const auto left = static_cast<int32_t>(last - first);
    const int32_t followed = left + (last < count_ ? 1 : 0);
    uint32_t unknown = 0;
    HIGHWAY_UNROLL
    for (int i = 0; i < kSize; ++i) {
      const int offset = i * kStep;
      const Real value = values[i] = offset <= left ? own[offset] : 0;
      const Real next = i * kStep < followed && !split ? own[i * kStep + 1] : NAN;
      unknown |= next == value && value != lowest ? 1U << i : 0;
    }
    return unknown;
  }

  // The same for one rank, and any table.
  HIGHWAY_INLINE bool read_off(uint32_t rank, uint32_t count, bool split, double& value) const {
    if (!can_read_off(count)) return false;
    const auto read = [&](auto real) {
      decltype(real) found[1];
      const uint32_t own = rank > 0 ? rank : 1;
      const bool known = read_off<1>(own, own, split, found) == 0;
      value = found[0];
      return known;
    };
    return wide_ ? read(0.0) : read(0.0F);
  }

  // Where the lookup of about this rank will read, if the sizes are about equal.
  HIGHWAY_INLINE const void* address_near(uint32_t rank) const {
    return table_ + uint64_t{rank < last_ ? rank : last_} * (wide_ ? 8 : 4);
  }

  // Whether the form tells each sample's value, and not just its bin.
  HIGHWAY_INLINE bool has_samples() const {
    return form_ == Form::kSorted || form_ == Form::kLevels;
  }

  // For the forms that have samples, and a row that is not empty:

  HIGHWAY_INLINE uint32_t sample_count() const { return count_; }

  // The reference's `index`-th smallest sample.
  HIGHWAY_INLINE double sample(uint32_t index) const {
    return form_ == Form::kSorted ? entry(index) : level_value(*this, index);
  }

  HIGHWAY_INLINE uint32_t samples_up_to(double value) const {
    if (form_ == Form::kSorted) {
      return first_where(0U, count_, [&](uint32_t index) { return entry(index) > value; });
    }
    if (levels().floating()) return up_to_floating_level(*this, value);
    const double level = value - summary_[0];
    if (!(level >= 0)) return 0;
    return level < last_ ? static_cast<uint32_t>(running(static_cast<uint32_t>(level))) : count_;
  }

  HIGHWAY_INLINE double between_samples(uint32_t rank, uint32_t count, bool split) const {
    return split ? among_samples(rank, count) : among_distinct_values(rank, count);
  }

  // For Form::kLevels.
  HIGHWAY_INLINE Levels levels() const { return {summary_[0], last_}; }

  // For the other forms:

  HIGHWAY_INLINE uint32_t bins() const { return last_; }
  HIGHWAY_INLINE Interval range() const { return {summary_[0], summary_[1]}; }
  HIGHWAY_INLINE double running(uint32_t edge) const {
    return reinterpret_cast<const double*>(table_)[edge];
  }

  // The first edge whose running count is positive and at least `count`, or else the last. The
  // search tries `probe` first, if it is not zero.
  HIGHWAY_INLINE uint32_t edge_reaching(double count, uint32_t probe = 0) const {
    const double least = count > 0 ? count : 0x1p-1074;
    const auto reaches = [&](uint32_t edge) { return running(edge) >= least; };
    uint32_t low = 0, high = last_;
    if (probe == 0 && last_ == kUsualBins) {  // Steps that are known take half the instructions.
      HIGHWAY_UNROLL
      for (uint32_t step = kUsualBins / 2; step > 0; step /= 2)
        low += reaches(low + step - 1) ? 0 : step;
      return reaches(low) ? low : low + 1;
    }
    if (probe > 0 && probe < last_) reaches(probe) ? high = probe : low = probe + 1;
    return first_where(low, high, reaches);
  }

  // The value that is a `share` of the way through the bin that ends at `edge`.
  HIGHWAY_INLINE double in_bin(uint32_t edge, double share) const {
    if (edge == 0) return summary_[0];
    const double value =
        between(summary_[0], summary_[1], divided_by_count(edge - 1 + share, last_));
    if (!whole_) return value;
    const Interval integers = integers_in_bin(edge);
    return integers.low <= integers.high ? clamp(value, integers.low, integers.high) : value;
  }

  HIGHWAY_INLINE Located among_bins(uint32_t rank, uint32_t count, bool split,
                                    uint32_t probe = 0) const {
    const double target =
        unfused_product(divided_by_count(split ? rank - 0.5 : rank, count), running(last_));
    const bool steps = form_ == Form::kSteps;
    // A rank that just fills a bin must not be rounded into the next, which may be far away.
    const uint32_t edge = edge_reaching(unfused_product(target, steps ? 1 : 1 - 0x1p-40), probe);
    const double below = running(edge > 0 ? edge - 1 : 0);
    const double share = steps || edge == 0 ? 0 : (target - below) / (running(edge) - below);
    return {in_bin(edge, share < 1 ? share : 1), edge};
  }

 private:
  HIGHWAY_INLINE static const char* table_of(const Reference& reference, int64_t row) {
    return static_cast<const char*>(reference.table) +
           row * reference.length * (reference.wide ? 8 : 4);
  }

  HIGHWAY_INLINE static int64_t row_for(const MatchArgs& args, int64_t input_row) {
    return args.reference.rows(args.input.first_row + input_row) - args.reference.first_row;
  }

  HIGHWAY_INLINE double entry(uint32_t index) const {
    return wide_ ? reinterpret_cast<const double*>(table_)[index]
                 : reinterpret_cast<const float*>(table_)[index];
  }

  // By value, so that a kernel's copy can stay in registers.
  template <bool kSplit>
  static HIGHWAY_OUT_OF_LINE double interpolate(Quantiles self, uint32_t rank, uint32_t count) {
    return self.has_samples() ? self.between_samples(rank, count, kSplit)
                              : self.among_bins(rank, count, kSplit).value;
  }

  static HIGHWAY_OUT_OF_LINE double level_value(Quantiles self, uint32_t index) {
    return self.levels().value(self.edge_above(index));
  }

  // The lowest level is -infinity, so every value has one up to it.
  static HIGHWAY_OUT_OF_LINE uint32_t up_to_floating_level(Quantiles self, double value) {
    return static_cast<uint32_t>(self.running(self.levels().up_to(value) - 1));
  }

  // The first edge whose running count is above `count`, or else the last.
  HIGHWAY_INLINE uint32_t edge_above(double count) const {
    return first_where(0U, last_, [&](uint32_t edge) { return running(edge) > count; });
  }

  // The product comes before the division, so that an edge that is an integer comes out as one.
  HIGHWAY_INLINE Interval integers_in_bin(uint32_t edge) const {
    const auto [low, high] = range();
    const double base = floor(low), fraction = low - base, width = high - low;
    const auto first_from = [&](uint32_t at) {
      return base + ceil(fraction + unfused_product(width, at) / last_);
    };
    // Bins of width one are a bin for each integer: range (0, 16) in 16 bins is for 0 to 15.
    const bool closed = edge == last_ && width != last_;
    return {first_from(edge - 1), closed ? floor(high) : first_from(edge) - 1};
  }

  // Each rank and each of the reference's samples stands at the middle of its share of quantiles.
  HIGHWAY_INLINE double among_samples(uint32_t rank, uint32_t count) const {
    const double place = count == count_ ? rank - 1.0 : (rank - 0.5) * count_ / count - 0.5;
    const bool inside = place > 0 && place < count_ - 1;
    const uint32_t index = inside ? static_cast<uint32_t>(place) : place <= 0 ? 0 : count_ - 1;
    if (form_ == Form::kSorted) {
      return inside ? between(entry(index), entry(index + 1), place - index) : entry(index);
    }
    const uint32_t edge = edge_above(index);
    const double value = levels().value(edge);
    if (!inside) return value;
    return between(value, running(edge) > index + 1 ? value : sample(index + 1), place - index);
  }

  // How many samples from `index` on, in this direction, equal the one there. Runs are mostly
  // short, so the search starts near.
  HIGHWAY_INLINE uint32_t run_length(uint32_t index, int direction, uint32_t most) const {
    const double value = entry(index);
    const auto differs = [&](uint64_t steps) {
      return entry(index + direction * static_cast<uint32_t>(steps)) != value;
    };
    uint64_t reach = 1;
    while (reach < most && !differs(reach)) reach *= 2;
    return static_cast<uint32_t>(
        first_where<uint64_t>(reach / 2 + 1, reach < most ? reach : most, differs));
  }

  // Linear between the points (share of samples up to a value, that value). It rounds step by step
  // as numpy.interp does, or truncating the result would sometimes differ from scikit-image by one.
  HIGHWAY_INLINE double among_distinct_values(uint32_t rank, uint32_t count) const {
    if (rank == 0) return sample(0);
    const uint64_t scaled = uint64_t{rank} * count_;
    const auto index = count == count_ ? rank - 1 : static_cast<uint32_t>((scaled - 1) / count);
    double value = 0;
    uint32_t run_start = 0, run_end = 0;
    if (form_ == Form::kSorted) {
      value = entry(index);
      if (value == entry(0)) return value;
      run_start = index + 1 - run_length(index, -1, index + 1);
      run_end = index + run_length(index, 1, count_ - index);
    } else {
      const uint32_t edge = edge_above(index);
      value = levels().value(edge);
      run_start = edge > 0 ? static_cast<uint32_t>(entry(edge - 1)) : 0;
      run_end = static_cast<uint32_t>(entry(edge));
    }
    if (run_start == 0 || scaled == uint64_t{run_end} * count) return value;

    const double previous = sample(run_start - 1);
    const double start = static_cast<double>(run_start) / count_;
    const double width = static_cast<double>(run_end) / count_ - start;
    const double into = static_cast<double>(rank) / count - start;
    const double point = unfused_product((value - previous) / width, into) + previous;
    return is_finite(point) ? (point < value ? point : value)
                            : between(previous, value, into / width);
  }

  Form form_;
  bool wide_;
  bool whole_;
  uint32_t last_;   // index in the table
  uint32_t count_;  // of samples, in the forms that have them
  const char* table_;
  const double* summary_;
};

}  // namespace highway_ext::histogram
