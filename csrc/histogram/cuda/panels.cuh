// Walks rows that lie densely in memory, four samples at a load.
//
// A *panel* is one contiguous row, or up to kMaxPanelRows interleaved ones. A block takes a span of
// one panel, and keeps a table for each of its rows. A thread's step is a whole number of samples
// of every row, so each of its four *lanes* stays in one row, whose constants it keeps in
// registers.
#pragma once

#include <numeric>
#include <optional>

#include "common/cuda/numeric.cuh"
#include "histogram/cuda/block.cuh"

namespace highway_ext::histogram::cuda {

inline constexpr int kLanes = 4;

// Offsets count elements.
struct Panels {
  int rows;        // in a panel
  int64_t pitch;   // from one sample of a row to the next
  int64_t length;  // from a panel's first element to past its last
  int threads;     // of a block that walk
  int across;      // of those that lie side by side
  int64_t step;
  int64_t span;  // steps for each block

  // Returns the panels of at most `most_rows`, for blocks of `threads`, if the rows have any.
  static std::optional<Panels> of(const Samples& samples, int most_rows, int threads) {
    const View& view = samples.values;
    const int64_t group = samples.interleaved(), pitch = view.samples.strides[0];
    if (samples.mask.data != nullptr || view.samples.dims != 1) return std::nullopt;
    Panels panels{.pitch = pitch};
    if (pitch == group && group <= std::min(most_rows, kMaxPanelRows)) {
      panels.rows = group;
      const int period = panels.rows / std::gcd(panels.rows, kLanes);
      panels.across = panels.threads = threads / period * period;
      panels.step = panels.threads * kLanes;
    } else {
      // Each sample of the panel is a few whole vectors, and the rest of the group is passed over.
      panels.rows = std::gcd<int64_t>(group, kMaxPanelRows);
      while (panels.rows > most_rows) panels.rows /= 2;
      int64_t offsets =
          pitch | panels.rows | reinterpret_cast<uintptr_t>(view.data) / bytes_in(view.type);
      for (int dim = 1; dim < view.rows.dims; ++dim) offsets |= view.rows.strides[dim];
      if (panels.rows == 0 || offsets % kLanes != 0) return std::nullopt;
      panels.across = panels.rows / kLanes, panels.threads = threads;
      panels.step = threads / panels.across * pitch;
    }
    if (samples.first_row % panels.rows != 0 || samples.rows % panels.rows != 0)
      return std::nullopt;
    panels.length = (samples.count - 1) * pitch + panels.rows;
    panels.span = panels.steps();
    return panels;
  }

  // A misaligned panel starts up to three elements into its first vector.
  int64_t steps() const { return (length + kLanes - 2) / step + 1; }

  // Cuts each panel into spans of at least `fewest` steps, for about `blocks` in all.
  dim3 cut(const Samples& samples, int64_t blocks, int64_t fewest) {
    const int64_t count = samples.rows / rows, spans = std::max<int64_t>(blocks / count, 1);
    span = std::max((steps() - 1) / spans + 1, fewest);
    return dim3(count, (steps() - 1) / span + 1);
  }
};

// Whether the output's elements lie as the input's do, with the same size and alignment.
inline bool is_laid_out_alike(const View& output, const View& input) {
  const auto same = [](const Indexer& a, const Indexer& b) {
    return a.dims == b.dims && std::equal(a.sizes, a.sizes + a.dims, b.sizes) &&
           std::equal(a.strides, a.strides + a.dims, b.strides);
  };
  const auto distance =
      reinterpret_cast<uintptr_t>(output.data) - reinterpret_cast<uintptr_t>(input.data);
  return bytes_in(output.type) == bytes_in(input.type) && distance % sizeof(uint4) == 0 &&
         same(output.rows, input.rows) && same(output.samples, input.samples);
}

// One thread's share of a span of a panel.
template <typename T>
class PanelWalk {
 public:
  using Lanes = Vector<T, kLanes>;
  static constexpr uint32_t kWhole = (1u << kLanes) - 1;

  __device__ PanelWalk(const Samples& samples, const Panels& panels, int panel, int span)
      : panels_(panels),
        offset_(samples.values.rows(samples.first_row + int64_t{panel} * panels.rows)),
        from_(static_cast<const T*>(samples.values.data) + offset_),
        skew_(reinterpret_cast<uintptr_t>(from_) / sizeof(T) % kLanes),
        in_line_(static_cast<int>(threadIdx.x % panels.across * kLanes) - skew_),
        first_(span * panels.span * panels.step + threadIdx.x / panels.across * panels.pitch +
               in_line_),
        end_(threadIdx.x < panels.threads ? first_ + panels.span * panels.step : first_) {}

  // Returns the row of a lane, within the panel.
  __device__ int row_of(int lane) const {
    return static_cast<uint32_t>(in_line_ + lane + kLanes * panels_.rows) % panels_.rows;
  }

  // Calls visit(lanes, a bit for each lane that exists). With kStore, the lanes that it leaves go
  // to the same places in `output`.
  template <int kInFlight, bool kStore, typename Visit>
  __device__ __forceinline__ void each(void* output, Visit visit) const {
    T* const to = kStore ? static_cast<T*>(output) + offset_ : nullptr;
    const int64_t step = panels_.step, end = min(end_, panels_.length - (kLanes - 1));
    for (int64_t at = first_ < 0 ? first_ + step : first_; at < end; at += kInFlight * step) {
      Lanes loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (at + i * step < end) loaded[i] = *reinterpret_cast<const Lanes*>(from_ + at + i * step);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (at + i * step >= end) break;
        visit(loaded[i], kWhole);
        if constexpr (kStore) *reinterpret_cast<Lanes*>(to + at + i * step) = loaded[i];
      }
    }
    // The panel's first and last vectors may be partly outside it.
    const int past = (panels_.length + skew_) % kLanes;
#pragma unroll 1
    for (int side = skew_ != 0 ? 0 : 1; side < (past != 0 ? 2 : 1); ++side) {
      const int64_t at = side == 0 ? -skew_ : panels_.length - past;
      if (at < first_ || at >= end_ || (at - first_) % step != 0) continue;
      const uint32_t present = side == 0 ? kWhole << skew_ & kWhole : (1u << past) - 1;
      Lanes lanes{};
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        if (present >> i & 1) lanes[i] = from_[at + i];
      }
      visit(lanes, present);
#pragma unroll
      for (int i = 0; i < kLanes && kStore; ++i) {
        if (present >> i & 1) to[at + i] = lanes[i];
      }
    }
  }

 private:
  const Panels& panels_;
  const int64_t offset_;
  const T* const from_;
  const int skew_;     // elements from the start of a vector to that of the panel
  const int in_line_;  // from there to the thread's first lane
  const int64_t first_, end_;
};

}  // namespace highway_ext::histogram::cuda
