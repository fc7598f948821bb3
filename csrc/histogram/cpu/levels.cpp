// Exact matching of rows of up to 16 bits, by counting.
//
// One pass counts each pattern of bits. Each level that occurs is then matched once, and its result
// goes into a table in the output's dtype. A second pass looks every sample up there. Neither pass
// converts a sample, so they depend only on the sizes of the input's and the output's elements.
#include <vector>

#include "histogram/cpu/rising.h"
#include "histogram/cpu/threads.h"

namespace highway_ext::histogram::cpu {
namespace {

// The samples of one row of a tensor, as elements of type T.
template <typename T>
class Cursor {
 public:
  Cursor(const View& view, int64_t row)
      : along_(view.samples),
        start_(view.data != nullptr ? static_cast<T*>(view.data) + view.rows(row) : nullptr) {}

  bool exists() const { return start_ != nullptr; }
  int64_t stride() const { return along_.strides[0]; }
  T* at(int64_t position) const { return start_ + along_(position); }

  // Returns where the samples from `position` on stop being a stride apart, or else `end`.
  int64_t end_of_line(int64_t position, int64_t end) const {
    if (!exists() || along_.dims == 1) return end;
    return std::min(end, position - position % along_.sizes[0] + along_.sizes[0]);
  }

 private:
  const Indexer& along_;
  T* start_;
};

// Calls visit(position, length) for each stretch in which every cursor has one stride.
template <typename Visit, typename... Cursors>
void for_each_line(int64_t begin, int64_t end, Visit visit, const Cursors&... cursors) {
  while (begin < end) {
    const int64_t stop = std::min({cursors.end_of_line(begin, end)...});
    visit(begin, stop - begin);
    begin = stop;
  }
}

template <typename Function>
void dispatch_pattern(Element type, Function function) {
  is_byte(type) ? function(uint8_t{}) : function(uint16_t{});
}

template <typename Pattern>
constexpr int kPatterns = 1 << 8 * sizeof(Pattern);

constexpr int kUnroll = 8;

// Counts a row by the bits of its samples. Masked samples are left out, but NaN and nodata are not.
template <typename Pattern>
class PatternCounter {
 public:
  explicit PatternCounter(const Spans& spans)
      : spans_(spans), counts_(size_t{kCopies} * kPitch * spans.parts()) {}

  const Spans& spans() const { return spans_; }
  uint32_t operator[](uint32_t pattern) const { return counts_[pattern]; }

  void count(const Samples& samples, int64_t row) {
    const Cursor<const Pattern> values(samples.values, samples.first_row + row);
    const Cursor<const uint8_t> mask(samples.mask, samples.first_row + row);
    spans_.for_each([&](int64_t part, int64_t begin, int64_t end) {
      uint32_t* counts = &counts_[part * kCopies * kPitch];
      std::fill_n(counts, kCopies * kPitch, 0);
      const auto count_line = [&](int64_t at, int64_t length) {
        if (!mask.exists()) return count_all(values.at(at), values.stride(), length, counts);
        count_unmasked(values.at(at), values.stride(), mask.at(at), mask.stride(), length, counts);
      };
      for_each_line(begin, end, count_line, values, mask);
    });
    for (size_t copy = kPitch; copy < counts_.size(); copy += kPitch) {
      for (int i = 0; i < kPatterns<Pattern>; ++i) counts_[i] += counts_[copy + i];
    }
  }

 private:
  // Neighbours are often equal, and an increment of one counter waits for the one before. Copies of
  // a 16-bit table would not stay in cache.
  static constexpr int kCopies = sizeof(Pattern) == 1 ? kUnroll : 1;
  static constexpr int64_t kPitch = kPatterns<Pattern> + 16;  // The copies share no cache set.

  static void count_all(const Pattern* values, int64_t stride, int64_t length, uint32_t* counts) {
    for (; length >= kUnroll; length -= kUnroll) {
#pragma GCC unroll 8
      for (int i = 0; i < kUnroll; ++i, values += stride)
        ++(counts + i % kCopies * kPitch)[*values];
    }
    for (int64_t i = 0; i < length; ++i) ++counts[values[i * stride]];
  }

  static void count_unmasked(const Pattern* values, int64_t stride, const uint8_t* mask,
                             int64_t mask_stride, int64_t length, uint32_t* counts) {
    for (int64_t i = 0; i < length; ++i) {
      counts[i % kCopies * kPitch + values[i * stride]] += mask[i * mask_stride] != 0 ? 1 : 0;
    }
  }

  Spans spans_;
  std::vector<uint32_t> counts_;  // [parts, kCopies, kPitch]; the totals end up in the first
};

// A counted row by its levels. Nodata has no samples here.
template <typename Pattern>
class LevelCounts {
 public:
  LevelCounts(const Samples& samples, const PatternCounter<Pattern>& counter)
      : levels_(Levels::of(samples.values.type)),
        counter_(counter),
        nodata_(std::isnan(samples.nodata) ? ~0U : levels_.up_to(samples.nodata) - 1) {}

  const Levels& levels() const { return levels_; }

  // Whether the level has a second pattern, which is -0.
  bool is_signed_zero(uint32_t level) const {
    return levels_.floating() && levels_.bits(level) == 0;
  }

  uint32_t operator[](uint32_t level) const {
    if (level == nodata_) return 0;
    return counter_[levels_.bits(level)] + (is_signed_zero(level) ? counter_[Levels::kSign] : 0);
  }

  uint32_t total() const {
    uint32_t sum = 0;
    for (uint32_t level = 0; level <= levels_.last(); ++level) sum += (*this)[level];
    return sum;
  }

 private:
  Levels levels_;
  const PatternCounter<Pattern>& counter_;
  uint32_t nodata_;  // a level
};

template <typename Pattern, typename Out>
void look_up(const Pattern* values, int64_t stride, const Out* table, Out* out, int64_t out_stride,
             int64_t length) {
#pragma GCC unroll 8
  for (int64_t i = 0; i < length; ++i) out[i * out_stride] = table[values[i * stride]];
}

template <typename Pattern, typename Out>
class LevelMatcher {
 public:
  explicit LevelMatcher(const Spans& spans) : counter_(spans), results_(kPatterns<Pattern>) {}

  void match(const MatchArgs& args, int64_t row) {
    if (unchanged_.empty()) tabulate_unchanged(args);
    counter_.count(args.input, row);
    tabulate(args, RisingMapping(args, row), args.strength_of(row));
    write(args, args.input.first_row + row);
  }

 private:
  // Calls visit(pattern, value) for every pattern.
  template <typename Visit>
  static void for_each_pattern(Element type, Visit visit) {
    with_typed(nullptr, type, [&](auto* typed) {
      using T = std::decay_t<decltype(*typed)>;
      if constexpr (sizeof(T) == sizeof(Pattern)) {
        for (int bits = 0; bits < kPatterns<Pattern>; ++bits) {
          T sample;
          const auto pattern = static_cast<Pattern>(bits);
          memcpy(static_cast<void*>(&sample), &pattern, sizeof(T));
          visit(pattern, static_cast<double>(value_of(sample)));
        }
      }
    });
  }

  void tabulate_unchanged(const MatchArgs& args) {
    unchanged_.resize(kPatterns<Pattern>);
    for_each_pattern(args.input.values.type, [&](Pattern pattern, double value) {
      const bool is_missing = value != value && std::is_integral_v<Out>;
      convert(is_missing ? args.hole.nodata : value, unchanged_[pattern]);
    });
    results_ = unchanged_;  // NaN and nodata keep these entries.
  }

  void tabulate(const MatchArgs& args, RisingMapping mapping, double strength) {
    const LevelCounts<Pattern> counts(args.input, counter_);
    const Levels levels = counts.levels();
    const uint32_t total = counts.total();
    const bool keeps = mapping.empty();
    uint32_t rank = 0;
    for (uint32_t level = 0; rank < total; ++level) {
      const uint32_t count = counts[level];
      if (count == 0) continue;
      rank += count;
      const double value = levels.value(level);
      const double matched = keeps ? value : mapping.at(value, rank, total, /*split=*/false);
      const double result = finished(args, strength, value, matched);
      convert(args.truncates ? trunc(result) : result, results_[levels.bits(level)]);
      if (counts.is_signed_zero(level)) {
        convert(keeps ? finished(args, strength, -0.0, -0.0) : result, results_[Levels::kSign]);
      }
    }
  }

  void write(const MatchArgs& args, int64_t row) const {
    const Cursor<const Pattern> values(args.input.values, row);
    const Cursor<const uint8_t> mask(args.input.mask, row);
    const Cursor<Out> output(args.output, row);
    const auto write_line = [&](int64_t at, int64_t length) {
      const Pattern* from = values.at(at);
      Out* to = output.at(at);
      const int64_t stride = values.stride(), out_stride = output.stride();
      if (!mask.exists()) return look_up(from, stride, results_.data(), to, out_stride, length);
      const Out* tables[] = {unchanged_.data(), results_.data()};
      const uint8_t* takes_part = mask.at(at);
      const int64_t mask_stride = mask.stride();
      for (int64_t i = 0; i < length; ++i) {
        to[i * out_stride] = tables[takes_part[i * mask_stride] != 0 ? 1 : 0][from[i * stride]];
      }
    };
    counter_.spans().for_each([&](int64_t, int64_t begin, int64_t end) {
      for_each_line(begin, end, write_line, values, mask, output);
    });
  }

  PatternCounter<Pattern> counter_;
  std::vector<Out> results_;    // by pattern
  std::vector<Out> unchanged_;  // the same, for samples that take no part
};

}  // namespace

void count_levels(const LevelCountArgs& args) {
  const Samples& samples = args.samples;
  dispatch_pattern(samples.values.type, [&](auto pattern) {
    using Pattern = decltype(pattern);
    for_each_row<PatternCounter<Pattern>>(samples, [&](auto& counter, int64_t row) {
      counter.count(samples, row);
      const LevelCounts<Pattern> counts(samples, counter);
      const uint32_t last = counts.levels().last();
      double* running = args.table + row * (last + 1);
      uint32_t sum = 0;
      for (uint32_t level = 0; level <= last; ++level) running[level] = sum += counts[level];
      args.summary[2 * row] = counts.levels().value(0);
      args.summary[2 * row + 1] = counts.levels().value(last);
    });
  });
}

void match_by_levels(const LevelMatchArgs& args) {
  const Samples& input = args.match.input;
  dispatch_pattern(input.values.type, [&](auto pattern) {
    with_typed(nullptr, args.match.output.type, [&](auto* typed) {
      using Matcher = LevelMatcher<decltype(pattern), std::decay_t<decltype(*typed)>>;
      for_each_row<Matcher>(input,
                            [&](auto& matcher, int64_t row) { matcher.match(args.match, row); });
    });
  });
}

}  // namespace highway_ext::histogram::cpu
