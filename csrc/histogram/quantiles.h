// One row of a reference, as a function from a rank in the input to a value.
#pragma once

#include "histogram/args.h"
#include "histogram/arithmetic.h"

namespace highway_ext::histogram {

class Quantiles {
 public:
  HIGHWAY_INLINE Quantiles(const MatchArgs& args, int64_t input_row)
      : form_(args.reference.form),
        wide_(args.reference.wide),
        last_(static_cast<uint32_t>(args.reference.length - 1)) {
    table_ = table_of(args, input_row);
    summary_ = args.reference.summary + 2 * row_for(args, input_row);
    const double total = form_ == Form::kSorted ? summary_[0] : entry(last_);
    if (form_ == Form::kSorted || form_ == Form::kLevels) {
      // A stored reference may be damaged, and must not send a lookup out of its table.
      const double most = form_ == Form::kSorted ? last_ + 1.0 : static_cast<double>(kMaxCount);
      count_ = total >= 1 ? static_cast<uint32_t>(total < most ? total : most) : 0;
    } else {
      count_ = total > 0 && last_ > 0 ? 1 : 0;
    }
  }

  HIGHWAY_INLINE static const char* table_of(const MatchArgs& args, int64_t input_row) {
    const Reference& reference = args.reference;
    return static_cast<const char*>(reference.table) +
           row_for(args, input_row) * reference.length * (reference.wide ? 8 : 4);
  }

  // With no samples there is nothing to match, and the input passes through.
  HIGHWAY_INLINE bool empty() const { return count_ == 0; }

  // The value for a sample that `rank` of its row's `count` samples are less than or equal to.
  // With `split`, no two samples have the same rank.
  HIGHWAY_INLINE double at(uint32_t rank, uint32_t count, bool split) const {
    double value[1];
    return read_off({rank}, count, split, value) != 0 ? value[0]
                                                      : interpolate(*this, rank, count, split);
  }

  // Those of several ranks' values that need no arithmetic. Returns a bit for each that it found.
  template <int kSize>
  HIGHWAY_INLINE uint32_t read_off(const uint32_t (&ranks)[kSize], uint32_t count, bool split,
                                   double (&values)[kSize]) const {
    if (form_ != Form::kSorted || count != count_) return 0;
    return wide_ ? read_off_as<double>(ranks, split, values)
                 : read_off_as<float>(ranks, split, values);
  }

  // Where the lookup of about this rank will read, if the sizes are about equal.
  HIGHWAY_INLINE const void* address_near(uint32_t rank) const {
    return table_ + uint64_t{rank < last_ ? rank : last_} * (wide_ ? 8 : 4);
  }

 private:
  HIGHWAY_INLINE static int64_t row_for(const MatchArgs& args, int64_t input_row) {
    return args.reference.rows(args.input.first_row + input_row) - args.reference.first_row;
  }

  HIGHWAY_INLINE double entry(uint32_t index) const {
    return wide_ ? reinterpret_cast<const double*>(table_)[index]
                 : reinterpret_cast<const float*>(table_)[index];
  }

  // With as many samples as the input, a rank's value is the sample of that rank, unless that is
  // inside a run of equal ones other than the first.
  template <typename Real, int kSize>
  HIGHWAY_INLINE uint32_t read_off_as(const uint32_t (&ranks)[kSize], bool split,
                                      double (&values)[kSize]) const {
    const Real* samples = reinterpret_cast<const Real*>(table_);
    const Real lowest = samples[0];
    uint32_t known = 0;
    HIGHWAY_UNROLL
    for (int i = 0; i < kSize; ++i) {
      const bool last = ranks[i] >= count_;
      const Real value = samples[ranks[i] > 0 ? ranks[i] - 1 : 0];
      const Real next = samples[last ? 0 : ranks[i]];
      values[i] = value;
      known |= split || last || next != value || value == lowest ? 1U << i : 0;
    }
    return known;
  }

  // By value, so that a kernel's copy can stay in registers.
  static HIGHWAY_OUT_OF_LINE double interpolate(Quantiles self, uint32_t rank, uint32_t count,
                                                bool split) {
    if (self.form_ == Form::kBinned || self.form_ == Form::kSteps) {
      return self.among_bins((split ? rank - 0.5 : rank) / count);
    }
    return split ? self.among_samples(rank, count) : self.among_distinct_values(rank, count);
  }

  // The first edge whose running count is above `count`, or else the last.
  HIGHWAY_INLINE uint32_t edge_above(double count) const {
    return first_where(0U, last_, [&](uint32_t edge) { return entry(edge) > count; });
  }

  // The reference's `index`-th smallest sample.
  HIGHWAY_INLINE double sample(uint32_t index) const {
    return form_ == Form::kSorted ? entry(index) : summary_[0] + edge_above(index);
  }

  HIGHWAY_INLINE double among_bins(double quantile) const {
    const double target = unfused_product(quantile, entry(last_));
    const uint32_t edge =
        first_where(0U, last_, [&](uint32_t at) { return entry(at) >= target && entry(at) > 0; });
    if (edge == 0) return summary_[0];
    const double below = entry(edge - 1);
    const double within = form_ == Form::kSteps ? 0 : (target - below) / (entry(edge) - below);
    return between(summary_[0], summary_[1], (edge - 1 + within) / last_);
  }

  // Each rank and each of the reference's samples stands at the middle of its share of quantiles.
  HIGHWAY_INLINE double among_samples(uint32_t rank, uint32_t count) const {
    const double place = count == count_ ? rank - 1.0 : (rank - 0.5) * count_ / count - 0.5;
    if (place <= 0) return sample(0);
    if (place >= count_ - 1) return sample(count_ - 1);
    const auto index = static_cast<uint32_t>(place);
    return between(sample(index), sample(index + 1), place - index);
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
    const double value = sample(index);
    if (value == sample(0)) return value;

    uint32_t run_start = 0, run_end = 0;
    if (form_ == Form::kSorted) {
      run_start = index + 1 - run_length(index, -1, index + 1);
      run_end = index + run_length(index, 1, count_ - index);
    } else {
      const uint32_t edge = edge_above(index);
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
  uint32_t last_;   // index in the table
  uint32_t count_;  // of samples, in the forms that have them
  const char* table_;
  const double* summary_;
};

}  // namespace highway_ext::histogram
