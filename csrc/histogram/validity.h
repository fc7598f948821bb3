// Which values are refused. The host raises an error for them, and the GPU asserts.
#pragma once

#include "histogram/bins.h"

namespace highway_ext::histogram {

// Samples are compared and passed through as doubles.
HIGHWAY_INLINE bool survives_double(int64_t sample) {
  int64_t back = 0;
  convert(static_cast<double>(sample), back);
  return back == sample;
}

HIGHWAY_INLINE bool is_count(double value) { return value >= 0 && value < kInfinity; }

// The least and the greatest value that a row, which is not empty, can give.
HIGHWAY_INLINE Interval reach_of(const Quantiles& row) {
  if (row.has_samples()) return {row.sample(0), row.sample(row.sample_count() - 1)};
  return {row.in_bin(row.edge_reaching(0), 0),
          row.in_bin(row.edge_reaching(row.running(row.bins())), 1)};
}

// Whether rounding and saturating to `integers` would leave little of a reference with this reach.
HIGHWAY_INLINE bool flattens(Interval reach, bool whole, Interval integers) {
  if (!is_finite(integers.high)) return false;
  const double least = integers.low < 0 ? 2 * integers.low : -integers.high;
  if (reach.low < least || reach.high > 2 * integers.high) return true;
  const bool outside = reach.high <= integers.low || reach.low >= integers.high;
  const bool fractions = !whole && reach.low >= 0 && reach.high <= 1;
  return reach.low < reach.high && (outside || fractions);
}

// For a row that is not empty.
HIGHWAY_INLINE bool holds_nodata(const Quantiles& row, const Demands& demands) {
  const double nodata = demands.nodata;
  if (nodata != nodata) return false;
  if (row.has_samples()) {
    const uint32_t count = row.samples_up_to(nodata);
    return count > 0 && count <= row.sample_count() && row.sample(count - 1) == nodata;
  }
  const auto [low, high] = row.range();
  // Only a row that was binned between its own extremes counts anything on its first edge.
  if (row.running(0) > 0 && (nodata == low || nodata == high)) return true;
  if (!(demands.cautious && nodata >= low && nodata <= high && is_finite(high - low))) return false;
  const auto bins = static_cast<int>(row.bins());
  const int edge = clamp(Edges(bins, low, high).place_of(nodata).slot - kLowSlot, 1, bins);
  return row.running(edge) > row.running(edge - 1);
}

}  // namespace highway_ext::histogram
