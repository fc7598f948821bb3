// Exact matching on the CPU: sort a row, then look each run of equal keys up once.
#include <atomic>

#include "histogram/cpu/rising.h"
#include "histogram/cpu/sorter.h"

namespace highway_ext::histogram::cpu {
namespace {

template <typename Order>
class RowMatcher {
  using Entry = typename Order::Entry;

 public:
  explicit RowMatcher(const Spans& spans) : sorter_(spans) {}

  void match(const MatchArgs& args, int64_t row) {
    const double strength = args.strength_of(row);
    const RowReader<typename Order::Real> reader(args.input, row);
    const RowWriter writer(args, row);
    const RisingMapping from_start(args, row);
    if (!entries_) entries_.reset(new Entry[args.input.count]);
    const uint32_t count =
        from_start.empty() ? 0 : sorter_.sort(reader, args.input.count, entries_.get());

    if (count < args.input.count) {
      sorter_.spans().read(reader, [&](int64_t, const auto& batch) {
        for (int i = 0; i < batch.size; ++i) {
          const double value = batch.values[i];
          if (!batch.takes_part(i)) {
            writer.write(batch.position(i), value);
          } else if (count == 0) {
            writer.write(batch.position(i), finished(args, strength, value, value));
          }
        }
      });
    }
    Spans(count, sorter_.spans().parts()).for_each([&](int64_t, int64_t at, int64_t end) {
      RisingMapping mapping = from_start;
      while (at < end) {
        const uint32_t rank = end_of_run(at, count);
        const double value = Order::value(entries_[at]);
        const double result =
            finished(args, strength, value, mapping.at(value, rank, count, Order::kSplit));
        for (; at < std::min<int64_t>(rank, end); ++at) {
          writer.write(Order::position(entries_[at]), result);
        }
      }
    });
  }

 private:
  uint32_t end_of_run(uint32_t at, uint32_t count) const {
    const auto key = Order::key(entries_[at]);
    while (at < count && Order::key(entries_[at]) == key) ++at;
    return at;
  }

  Sorter<Order> sorter_;
  std::unique_ptr<Entry[]> entries_;
};

}  // namespace

void sort(const SortArgs& args) {
  const Samples& samples = args.samples;
  const Sorted& sorted = args.sorted;
  dispatch_real(is_wide(samples.values.type), [&](auto real) {
    using Real = decltype(real);
    for_each_row<Sorter<ValueOrder<Real>>>(samples, [&](auto& sorter, int64_t row) {
      Real* values = static_cast<Real*>(sorted.table) + row * samples.count;
      const uint32_t count = sorter.sort({samples, row}, samples.count, values);
      std::fill(values + count, values + samples.count, NAN);
      sorted.summary[2 * row] = count;
      sorted.summary[2 * row + 1] = 0;
    });
  });
}

void match_exactly(const MatchArgs& args) {
  const Samples& input = args.input;
  dispatch_order<KeepOrder>(is_wide(input.values.type), args.split, [&](auto order) {
    for_each_row<RowMatcher<decltype(order)>>(
        input, [&](auto& matcher, int64_t row) { matcher.match(args, row); });
  });
}

bool all_take_part(const Samples& samples) {
  std::atomic<bool> all{true};
  dispatch_real(is_wide(samples.values.type), [&](auto real) {
    for_each_row<Spans>(samples, [&](const Spans& spans, int64_t row) {
      spans.read(RowReader<decltype(real)>(samples, row), [&](int64_t, const auto& batch) {
        if (batch.taking_part != (1U << batch.size) - 1)
          all.store(false, std::memory_order_relaxed);
      });
    });
  });
  return all;
}

bool any_takes_part(const Samples& samples, int64_t row) {
  bool found = false;
  dispatch_real(is_wide(samples.values.type), [&](auto real) {
    const RowReader<decltype(real)> reader(samples, row);
    for (int64_t at = 0; at < samples.count && !found; at += kBatchSize) {
      found = reader.read(at, 1, samples.count).taking_part != 0;
    }
  });
  return found;
}

}  // namespace highway_ext::histogram::cpu
