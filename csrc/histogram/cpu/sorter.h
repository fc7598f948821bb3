// Sorts a row with a radix sort.
//
// A long row is first scattered, straight from the tensor, into buckets by its keys' leading bits.
// Most buckets then fit in cache, and threads can sort them apart. A bucket, or a short row, is
// sorted from the least significant digit, over just the bits in which its keys differ.
#pragma once

#include <atomic>
#include <memory>
#include <utility>
#include <vector>

#include "histogram/cpu/threads.h"
#include "histogram/orders.h"

namespace highway_ext::histogram::cpu {

template <typename Order>
class Sorter {
  using Key = typename Order::Key;
  using Entry = typename Order::Entry;
  using Reader = RowReader<typename Order::Real>;

 public:
  explicit Sorter(const Spans& spans) : spans_(spans), spare_(spans.parts()) {}

  const Spans& spans() const { return spans_; }

  // Puts the samples that take part into `entries`, in order, and returns their number.
  uint32_t sort(const Reader& reader, int64_t length, Entry* entries) {
    if (length <= kShortRow && spans_.parts() == 1) {
      Entry* end = entries;
      visit(reader, [&](int64_t, const Entry& entry) { *end++ = entry; });
      sort_bucket(entries, end - entries, spare_[0]);
      return end - entries;
    }
    scatter(reader, entries);
    std::atomic<int> next{0};
    spans_.for_each([&](int64_t part, int64_t, int64_t) {
      // After the scatter, the last part's cursors are at the buckets' ends.
      const uint32_t* ends = &cursors_[size_t{kBuckets} * (spans_.parts() - 1)];
      for (int bucket = next++; bucket < kBuckets; bucket = next++) {
        const uint32_t start = bucket > 0 ? ends[bucket - 1] : 0;
        sort_bucket(entries + start, ends[bucket] - start, spare_[part]);
      }
    });
    return cursors_.back();
  }

 private:
  static constexpr int64_t kShortRow = 1 << 16;
  static constexpr int64_t kFewEntries = 48;
  static constexpr int kBucketBits = 12, kBuckets = 1 << kBucketBits;
  static constexpr int kMaxDigitBits = 11;

  struct alignas(64) KeyRange {
    Key low = ~Key{0};
    Key high = 0;

    void include(Key key) { low = std::min(low, key), high = std::max(high, key); }
    int bits() const {
      int count = 0;
      for (Key span = high > low ? high - low : 0; span != 0; span >>= 1) ++count;
      return count;
    }
  };

  template <typename Visit>
  void visit(const Reader& reader, Visit visit_entry) const {
    spans_.read(reader, [&](int64_t part, const auto& batch) {
      for (int i = 0; i < batch.size; ++i) {
        if (batch.takes_part(i)) {
          visit_entry(part, Order::entry(batch.values[i], batch.position(i)));
        }
      }
    });
  }

  void scatter(const Reader& reader, Entry* entries) {
    std::vector<KeyRange> ranges(spans_.parts());
    visit(reader,
          [&](int64_t part, const Entry& entry) { ranges[part].include(Order::key(entry)); });
    KeyRange range;
    for (const KeyRange& part : ranges) {
      range = {std::min(range.low, part.low), std::max(range.high, part.high)};
    }
    const int shift = std::max(range.bits() - kBucketBits, 0);
    const auto cursor = [&](int64_t part, const Entry& entry) -> uint32_t& {
      return cursors_[part * kBuckets + static_cast<int>((Order::key(entry) - range.low) >> shift)];
    };

    cursors_.assign(size_t{kBuckets} * spans_.parts(), 0);
    visit(reader, [&](int64_t part, const Entry& entry) { ++cursor(part, entry); });
    uint32_t start = 0;
    for (int bucket = 0; bucket < kBuckets; ++bucket) {
      for (size_t at = bucket; at < cursors_.size(); at += kBuckets) {
        start += std::exchange(cursors_[at], start);
      }
    }
    visit(reader,
          [&](int64_t part, const Entry& entry) { entries[cursor(part, entry)++] = entry; });
  }

  static void sort_bucket(Entry* entries, int64_t count, std::vector<Entry>& spare) {
    if (count <= kFewEntries) {
      std::sort(entries, entries + count,
                [](const Entry& a, const Entry& b) { return Order::key(a) < Order::key(b); });
      return;
    }
    KeyRange range;
    for (int64_t i = 0; i < count; ++i) range.include(Order::key(entries[i]));
    if (range.bits() == 0) return;
    const int passes = ceil_div(range.bits(), count < 1024 ? 8 : kMaxDigitBits);
    const int digit_bits = ceil_div(range.bits(), passes), digits = 1 << digit_bits;

    if (static_cast<int64_t>(spare.size()) < count) {
      spare = std::vector<Entry>();  // Freed first, so that the two never exist together.
      spare.resize(count);
    }
    Entry *from = entries, *to = spare.data();
    for (int shift = 0; shift < passes * digit_bits; shift += digit_bits, std::swap(from, to)) {
      const auto digit = [&](const Entry& entry) {
        return static_cast<int>((Order::key(entry) - range.low) >> shift) & (digits - 1);
      };
      uint32_t cursors[1 << kMaxDigitBits];
      std::fill_n(cursors, digits, 0);
      for (int64_t i = 0; i < count; ++i) ++cursors[digit(from[i])];
      uint32_t start = 0;
      for (int i = 0; i < digits; ++i) start += std::exchange(cursors[i], start);
      for (int64_t i = 0; i < count; ++i) to[cursors[digit(from[i])]++] = from[i];
    }
    if (from != entries) std::copy_n(from, count, entries);
  }

  Spans spans_;
  std::vector<uint32_t> cursors_;          // [parts, kBuckets]
  std::vector<std::vector<Entry>> spare_;  // for each part
};

}  // namespace highway_ext::histogram::cpu
