// Shares the rows among threads. If there are too few rows, the threads share each one in turn.
#pragma once

#include <algorithm>

#include "common/cpu/runtime.h"
#include "histogram/rows.h"

namespace highway_ext::histogram::cpu {

// Samples that are worth waking a thread for.
inline constexpr int64_t kGrain = 1 << 15;

// A row cut into one span for each thread that works on it.
class Spans {
 public:
  Spans(int64_t length, int parts) : length_(length), parts_(parts) {}

  int parts() const { return parts_; }

  // Calls visit(part, begin, end), in parallel.
  template <typename Visit>
  void for_each(Visit visit) const {
    if (parts_ == 1) return visit(0, 0, length_);
    parallel_for(0, parts_, 1, [&](int64_t first, int64_t last) {
      for (int64_t part = first; part < last; ++part) {
        visit(part, length_ * part / parts_, length_ * (part + 1) / parts_);
      }
    });
  }

  // Calls visit(part, batch) for every batch of the row.
  template <typename Real, typename Visit>
  void read(const RowReader<Real>& reader, Visit visit) const {
    for_each([&](int64_t part, int64_t begin, int64_t end) {
      for (; begin < end; begin += kBatchSize) visit(part, reader.read(begin, 1, end));
    });
  }

 private:
  int64_t length_;
  int parts_;
};

// Calls visit(worker, row) for every row. A worker is built from a row's Spans, and holds the
// buffers that one thread's rows share.
template <typename Worker, typename Visit>
void for_each_row(const Samples& samples, Visit visit) {
  const int threads = thread_count();
  const auto parts = static_cast<int>(std::clamp<int64_t>(samples.count / kGrain, 1, threads));
  const bool within_rows = parts > 1 && samples.rows < int64_t{2} * threads;
  const auto run = [&](int64_t begin, int64_t end) {
    Worker worker(Spans(samples.count, within_rows ? parts : 1));
    for (int64_t row = begin; row < end; ++row) visit(worker, row);
  };
  if (within_rows) return run(0, samples.rows);
  parallel_for(0, samples.rows, std::max<int64_t>(kGrain / samples.count, 1), run);
}

}  // namespace highway_ext::histogram::cpu
