// One row of a source, as a function from a value to its rank among `count()`. A value outside the
// source's range counts as the nearer end.
#pragma once

#include "histogram/quantiles.h"

namespace highway_ext::histogram {

class SourceRanks {
 public:
  HIGHWAY_INLINE SourceRanks(const MatchArgs& args, int64_t row)
      : row_(args.source, args.source.rows(args.input.first_row + row)) {
    if (row_.empty()) return;
    if (row_.has_samples()) {
      count_ = row_.sample_count();
      return;
    }
    // Bins give ranks between the whole numbers, so they are scaled up. A whole factor keeps the
    // share exact where the rank is.
    const double total = row_.running(row_.bins()), most = kMaxCount;
    count_ = static_cast<uint32_t>(
        total == floor(total) && total <= most ? total * floor(most / total) : most);
  }

  HIGHWAY_INLINE const Quantiles& row() const { return row_; }
  HIGHWAY_INLINE bool empty() const { return row_.empty(); }
  HIGHWAY_INLINE uint32_t count() const { return count_; }

  HIGHWAY_INLINE uint32_t of(double value) const {
    if (row_.has_samples()) {
      const uint32_t rank = row_.samples_up_to(value);
      return rank > 0 ? rank : row_.samples_up_to(row_.sample(0));
    }
    const double rank =
        rint(unfused_product(counted_up_to(value) / row_.running(row_.bins()), count_));
    return rank > 0 ? static_cast<uint32_t>(rank < count_ ? rank : count_) : 0;
  }

 private:
  // A bin's samples are spread evenly over its width, or over its integers.
  HIGHWAY_INLINE double counted_up_to(double value) const {
    const auto [low, high] = row_.range();
    const double bins = row_.bins(), width = high - low;
    value = clamp(value, low, high);
    const bool whole = row_.whole() && is_finite(width);
    const double place =
        whole ? (fmax(floor(value), low) - low) * bins / width
              : unfused_product(half_distance(low, value) / half_distance(low, high), bins);
    if (!(place >= 0)) return row_.running(row_.bins());  // The row is constant.
    const double bin = fmin(floor(place), bins - 1);
    const auto edge = static_cast<uint32_t>(bin);

    double share = place - bin;
    if (whole) {
      // What is counted on the first edge is not in the first bin.
      const double least = row_.running(0) > 0 ? low + 1 : low;
      const double first = fmax(ceil(low + width * bin / bins), least);
      const double end =
          bin == bins - 1 && width != bins ? floor(high) + 1 : ceil(low + width * (bin + 1) / bins);
      share = (floor(value) + 1 - first) / fmax(end - first, 1.0);
    }
    const double below = row_.running(edge);
    return below + unfused_product(row_.running(edge + 1) - below, clamp(share, 0.0, 1.0));
  }

  Quantiles row_;
  uint32_t count_ = 0;
};

// What a row's values are matched to, one at a time and in any order, with ties kept.
class Mapping {
 public:
  HIGHWAY_INLINE Mapping(const MatchArgs& args, int64_t row)
      : args_(args),
        row_(row),
        quantiles_(args, row),
        empty_(quantiles_.empty() || (args.has_source() && SourceRanks(args, row).empty())) {}

  // Whether the row stays as it is.
  HIGHWAY_INLINE bool empty() const { return empty_; }

  // `rank` and `count` are the value's own in its row. A source replaces them.
  HIGHWAY_INLINE double at(double value, uint32_t rank, uint32_t count) const {
    if (empty_) return value;
    if (args_.has_source()) {
      const SourceRanks source(args_, row_);
      rank = source.of(value), count = source.count();
    }
    return quantiles_.at(rank, count, /*split=*/false);
  }

 private:
  const MatchArgs& args_;
  int64_t row_;
  Quantiles quantiles_;
  bool empty_;
};

}  // namespace highway_ext::histogram
