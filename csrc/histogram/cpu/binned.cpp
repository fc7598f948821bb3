// Counting in bins on the CPU, and matching from the counts. Each thread counts on its own.
#include <vector>

#include "common/cpu/runtime.h"
#include "histogram/bins.h"
#include "histogram/cpu/threads.h"
#include "histogram/orders.h"

namespace highway_ext::histogram::cpu {
namespace {

template <typename Real>
class RowCounter {
 public:
  explicit RowCounter(const Spans& spans) : spans_(spans), counts_(spans.parts()) {}

  // Leaves the row's running counts in `running()`.
  Bins count(const RowReader<Real>& reader, const BinRule& rule) {
    const Extremes<Real> extremes = rule.given ? Extremes<Real>() : find_extremes(reader);
    const Bins bins(rule, extremes.low, extremes.high);
    for (auto& counts : counts_) counts.assign(slot_count(rule), 0);
    spans_.read(reader, [&](int64_t part, const auto& batch) {
      for_each_slot(rule, bins, batch, [&](int slot) { ++counts_[part][slot]; });
    });
    uint32_t sum = 0;
    for (int slot = 0; slot < slot_count(rule); ++slot) {
      for (const auto& counts : counts_) sum += counts[slot];
      counts_[0][slot] = sum;
    }
    return bins;
  }

  const uint32_t* running() const { return counts_[0].data(); }

  void match(const MatchArgs& args, const BinRule& rule, int64_t row) {
    const RowReader<Real> reader(args.input, row);
    const Bins bins = count(reader, rule);
    const BinMatcher matcher(args, rule, row, running());
    const RampMaker maker(args, rule, Quantiles(args, row), running());
    ramps_.resize(args.split ? 0 : slot_count(rule));
    for (int slot = 0; slot < static_cast<int>(ramps_.size()); ++slot) {
      const bool empty = slot > 0 && running()[slot] == running()[slot - 1];
      ramps_[slot] =
          empty ? Ramp::flat({ramps_[slot - 1].top, ramps_[slot - 1].edge}) : maker.ramp_of(slot);
      maker.add_slopes(bins, ramps_.data(), slot);
    }
    spans_.read(reader, [&](int64_t, const auto& batch) {
      matcher.splits() ? matcher.write_by_rank(bins, batch)
                       : matcher.write_by_ramp(bins, ramps_.data(), batch);
    });
  }

 private:
  Extremes<Real> find_extremes(const RowReader<Real>& reader) const {
    struct alignas(64) Part : Extremes<Real> {};
    std::vector<Part> parts(spans_.parts());
    spans_.read(reader,
                [&](int64_t part, const auto& batch) { parts[part].include_finite(batch); });
    for (const Part& part : parts) parts[0].include(part);
    return parts[0];
  }

  Spans spans_;
  std::vector<std::vector<uint32_t>> counts_;  // for each part
  std::vector<Ramp> ramps_;
};

}  // namespace

void count(const CountArgs& args) {
  const Samples& samples = args.samples;
  const BinRule& rule = args.rule;
  dispatch_real(is_wide(samples.values.type), [&](auto real) {
    for_each_row<RowCounter<decltype(real)>>(samples, [&](auto& counter, int64_t row) {
      const Bins bins = counter.count({samples, row}, rule);
      for (int i = 0; i <= rule.bins; ++i) store_tally(args.tally, rule, row, i, counter.running());
      store_summary(args.tally, rule, row, bins, counter.running());
    });
  });
}

void match_by_bins(const BinnedMatchArgs& args) {
  const Samples& input = args.match.input;
  dispatch_real(is_wide(input.values.type), [&](auto real) {
    for_each_row<RowCounter<decltype(real)>>(
        input, [&](auto& counter, int64_t row) { counter.match(args.match, args.rule, row); });
  });
}

void accumulate(const AccumulateArgs& args) {
  const int64_t bins = args.bins;
  parallel_for(0, args.rows, std::max<int64_t>(kGrain / bins, 1), [&](int64_t row, int64_t end) {
    for (; row < end; ++row) {
      accumulate_row(args.counts + row * bins, bins, args.cumulative + row * (bins + 1));
    }
  });
}

}  // namespace highway_ext::histogram::cpu
