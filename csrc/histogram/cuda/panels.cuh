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

// A stretch of memory as aligned vectors, of which the first and the last may be partly outside it.
// A vector is named by the offset of its first lane from the start of the stretch.
template <typename T, typename Offset>
class Vectors {
 public:
  using Lanes = Vector<T, kLanes>;

  __device__ Vectors(void* data, int64_t start, Offset length)
      : start_(static_cast<T*>(data) + start), length_(length) {}

  __device__ int first() const {
    return -static_cast<int>(reinterpret_cast<uintptr_t>(start_) / sizeof(T) % kLanes);
  }
  __device__ bool is_whole(Offset at) const { return at >= 0 && at <= length_ - kLanes; }
  __device__ Lanes& whole(Offset at) const { return *reinterpret_cast<Lanes*>(start_ + at); }

  // Returns a bit for each lane that is inside.
  __device__ uint32_t present(Offset at) const {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) bits |= at + i >= 0 && at + i < length_ ? 1u << i : 0;
    return bits;
  }

  // A lane that is outside has all its bits set, which is NaN in every floating type.
  __device__ __forceinline__ Lanes load_part(Offset at) const {
    Lanes lanes;
    memset(&lanes, 0xff, sizeof(lanes));
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      if (present(at) >> i & 1) lanes[i] = start_[at + i];
    }
    return lanes;
  }

  __device__ __forceinline__ void store_part(Offset at, const Lanes& lanes) const {
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      if (present(at) >> i & 1) start_[at + i] = lanes[i];
    }
  }

 private:
  T* const start_;
  const Offset length_;
};

// One thread's share of a span of a panel.
template <typename T>
class PanelWalk {
 public:
  using Lanes = Vector<T, kLanes>;
  static constexpr uint32_t kWhole = (1u << kLanes) - 1;

  __device__ PanelWalk(const Samples& samples, const Panels& panels, int panel, int span)
      : panels_(panels),
        offset_(samples.values.rows(samples.first_row + int64_t{panel} * panels.rows)),
        from_(samples.values.data, offset_, panels.length),
        in_line_(static_cast<int>(threadIdx.x % panels.across * kLanes) + from_.first()),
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
    const Vectors<T, int64_t> to(output, kStore ? offset_ : 0, panels_.length);
    const int64_t step = panels_.step, end = min(end_, panels_.length - (kLanes - 1));
    for (int64_t at = first_ < 0 ? first_ + step : first_; at < end; at += kInFlight * step) {
      Lanes loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (at + i * step < end) loaded[i] = from_.whole(at + i * step);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (at + i * step >= end) break;
        visit(loaded[i], kWhole);
        if constexpr (kStore) to.whole(at + i * step) = loaded[i];
      }
    }
    const int past = (panels_.length - from_.first()) % kLanes;
#pragma unroll 1
    for (int side = from_.first() != 0 ? 0 : 1; side < (past != 0 ? 2 : 1); ++side) {
      const int64_t at = side == 0 ? from_.first() : panels_.length - past;
      if (at < first_ || at >= end_ || (at - first_) % step != 0) continue;
      Lanes lanes = from_.load_part(at);
      visit(lanes, from_.present(at));
      if constexpr (kStore) to.store_part(at, lanes);
    }
  }

 private:
  const Panels& panels_;
  const int64_t offset_;
  const Vectors<T, int64_t> from_;
  const int in_line_;  // from the start of the panel to the thread's first lane
  const int64_t first_, end_;
};

}  // namespace highway_ext::histogram::cuda
