// What a row's samples are matched to, for a caller that takes them in rising order.
//
// Each lookup then starts where the last one ended, and no table is searched from its start.
#pragma once

#include <algorithm>
#include <optional>

#include "histogram/sources.h"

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

// Gives what Mapping does, for values that never fall. It can split ties too.
class RisingMapping {
 public:
  RisingMapping(const MatchArgs& args, int64_t row)
      : quantiles_(args, row), is_sorted_(args.source.form == Form::kSorted) {
    if (args.has_source()) source_.emplace(args, row);
    if (source_ && !source_->empty() && is_sorted_) rank_ = source_->of(-kInfinity);
  }

  // Whether the row stays as it is.
  bool empty() const { return quantiles_.empty() || (source_ && source_->empty()); }

  // `rank` and `count` are the sample's own in its row. A source replaces them.
  double at(double value, uint32_t rank, uint32_t count, bool split) {
    if (!source_) return quantiles_.at(rank, count, split);
    const auto is_above = [&](uint32_t at) { return source_->row().sample(at) > value; };
    rank_ = is_sorted_ ? first_near(rank_, source_->count(), is_above) : source_->of(value);
    return quantiles_.at(rank_, source_->count(), split);
  }

 private:
  RisingQuantiles quantiles_;
  std::optional<SourceRanks> source_;
  bool is_sorted_;
  uint32_t rank_ = 0;  // in the source
};

}  // namespace highway_ext::histogram::cpu
