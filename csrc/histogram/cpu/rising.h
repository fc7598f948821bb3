// What a row's samples are matched to, for a caller that takes them in rising order.
//
// Each lookup then starts where the last one ended, and no table is searched from its start.
#pragma once

#include <algorithm>

#include "histogram/mapping.h"
#include "histogram/quantiles.h"

namespace highway_ext::histogram::cpu {

// As first_where, in steps that double, for an answer that is likely to be near `low`.
template <typename Predicate>
inline uint32_t first_near(uint32_t low, uint32_t high, Predicate holds) {
  uint64_t step = 1;
  for (; step <= high - low && !holds(static_cast<uint32_t>(low + step - 1)); step *= 2) {
    low += step;
  }
  return first_where(low, static_cast<uint32_t>(std::min<uint64_t>(low + step - 1, high)), holds);
}

// Gives what Quantiles::at does, for ranks that never fall.
class RisingQuantiles {
 public:
  RisingQuantiles(const MatchArgs& args, int64_t row)
      : quantiles_(args, row),
        walks_(args.reference.form == Form::kLevels && !quantiles_.empty()),
        levels_(quantiles_.levels()),
        total_(quantiles_.sample_count()) {
    if (walks_) run_ = run_after(0, 0);
  }

  bool empty() const { return quantiles_.empty(); }

  double at(uint32_t rank, uint32_t count, bool split) {
    if (!walks_) return quantiles_.at(rank, count, split);
    return split ? among_samples(rank, count) : among_distinct_values(rank, count);
  }

 private:
  // The samples of one level.
  struct Run {
    uint32_t level;
    uint32_t start;
    uint32_t end;
  };

  // The first run, from `level` on, that ends after `index`.
  Run run_after(uint32_t level, double index) const {
    return run_at(first_near(level, levels_.last(),
                             [&](uint32_t at) { return quantiles_.running(at) > index; }));
  }

  Run run_at(uint32_t level) const {
    return {level, level > 0 ? running(level - 1) : 0, running(level)};
  }

  uint32_t running(uint32_t level) const {
    return static_cast<uint32_t>(quantiles_.running(level));
  }

  double among_samples(uint32_t rank, uint32_t count) {
    const double place = count == total_ ? rank - 1.0 : (rank - 0.5) * total_ / count - 0.5;
    const bool inside = place > 0 && place < total_ - 1;
    const uint32_t index = inside ? static_cast<uint32_t>(place) : place <= 0 ? 0 : total_ - 1;
    if (index >= run_.end) run_ = run_after(run_.level, index);
    const double value = levels_.value(run_.level);
    if (!inside) return value;
    const uint32_t next = index + 1 < run_.end ? run_.level : run_after(run_.level, run_.end).level;
    return between(value, levels_.value(next), place - index);
  }

  double among_distinct_values(uint32_t rank, uint32_t count) {
    const uint64_t scaled = uint64_t{rank} * total_;
    if (uint64_t{run_.end} * count < scaled) {
      const uint32_t from = run_.level;
      run_ =
          run_at(first_near(std::min(from + 1, levels_.last()), levels_.last(),
                            [&](uint32_t at) { return uint64_t{running(at)} * count >= scaled; }));
      uint32_t before = std::max(run_.level, 1U) - 1;
      while (before > from && running(before - 1) == run_.start) --before;
      previous_ = levels_.value(before);
      start_ = static_cast<double>(run_.start) / total_;
      width_ = static_cast<double>(run_.end) / total_ - start_;
      slope_ = (levels_.value(run_.level) - previous_) / width_;
    }
    const double value = levels_.value(run_.level);
    if (run_.start == 0 || scaled == uint64_t{run_.end} * count) return value;
    const double into = static_cast<double>(rank) / count - start_;
    const double point = unfused_product(slope_, into) + previous_;
    return is_finite(point) ? std::min(point, value) : between(previous_, value, into / width_);
  }

  Quantiles quantiles_;
  bool walks_;
  Levels levels_;
  uint32_t total_;
  Run run_{};
  // The line from the run before to this one, over the shares of the samples.
  double previous_ = 0, start_ = 0, width_ = 0, slope_ = 0;
};

// One row of a source, as a function from a value to its rank among `count()`. The values must
// never fall. One outside the source's range counts as the nearer end.
class RisingRanks {
 public:
  RisingRanks(const Reference& source, int64_t input_row)
      : row_(source, source.rows(input_row)), sorted_(source.form == Form::kSorted) {
    if (row_.empty()) return;
    if (row_.has_samples()) {
      count_ = row_.sample_count();
      rank_ = row_.samples_up_to(row_.sample(0));
      return;
    }
    // Bins give ranks between the whole numbers, so they are scaled up. A whole factor keeps the
    // share exact where the rank is.
    const double total = row_.running(row_.bins()), most = kMaxCount;
    count_ = static_cast<uint32_t>(
        total == floor(total) && total <= most ? total * floor(most / total) : most);
  }

  bool empty() const { return row_.empty(); }
  uint32_t count() const { return count_; }

  uint32_t of(double value) {
    if (sorted_) {
      return rank_ =
                 first_near(rank_, count_, [&](uint32_t at) { return row_.sample(at) > value; });
    }
    if (row_.has_samples()) return std::max(rank_, row_.samples_up_to(value));
    const double rank = rint(counted_up_to(value) / row_.running(row_.bins()) * count_);
    return rank > 0 ? static_cast<uint32_t>(std::min<double>(rank, count_)) : 0;
  }

 private:
  // A bin's samples are spread evenly over its width, or over its integers.
  double counted_up_to(double value) const {
    const auto [low, high] = row_.range();
    const double bins = row_.bins(), width = high - low;
    value = clamp(value, low, high);
    const bool whole = row_.whole() && is_finite(width);
    const double place = whole ? (std::max(floor(value), low) - low) * bins / width
                               : half_distance(low, value) / half_distance(low, high) * bins;
    if (!(place >= 0)) return row_.running(row_.bins());  // The row is constant.
    const double bin = std::min(floor(place), bins - 1);
    const auto edge = static_cast<uint32_t>(bin);

    double share = place - bin;
    if (whole) {
      // What is counted on the first edge is not in the first bin.
      const double least = row_.running(0) > 0 ? low + 1 : low;
      const double first = std::max(ceil(low + width * bin / bins), least);
      const double end =
          bin == bins - 1 && width != bins ? floor(high) + 1 : ceil(low + width * (bin + 1) / bins);
      share = (floor(value) + 1 - first) / std::max(end - first, 1.0);
    }
    const double below = row_.running(edge);
    return below + unfused_product(row_.running(edge + 1) - below, clamp(share, 0.0, 1.0));
  }

  Quantiles row_;
  bool sorted_;
  uint32_t count_ = 0;
  uint32_t rank_ = 0;  // No later value has a lower one.
};

class RisingMapping {
 public:
  RisingMapping(const MappingArgs& args, int64_t row) : quantiles_(args.match, row) {
    if (args.source) ranks_.emplace(*args.source, args.match.input.first_row + row);
  }

  // Whether the row stays as it is.
  bool empty() const { return quantiles_.empty() || (ranks_ && ranks_->empty()); }

  // `rank` and `count` are the sample's own in its row. A source replaces them.
  double at(double value, uint32_t rank, uint32_t count, bool split) {
    if (ranks_) rank = ranks_->of(value), count = ranks_->count();
    return quantiles_.at(rank, count, split);
  }

 private:
  RisingQuantiles quantiles_;
  std::optional<RisingRanks> ranks_;
};

}  // namespace highway_ext::histogram::cpu
