// The *classes* that splitters cut a long row into, in one or more *levels*.
//
// The even class 2j is the bucket between splitters j - 1 and j, and the odd class 2j + 1 is the
// samples equal to splitter j. Those need no ranking, however many they are, so ties cannot
// overflow a bucket. A row's last splitter is the largest key, and its odd class is the samples
// that take no part.
//
// A tile's stores are coalesced only if it has several samples for each bucket, so a level has few
// splitters. It cuts *parts*: the rows at the first level, and at each later one the buckets of the
// level before. Every index counts from the start of its row.
#pragma once

#include "histogram/cuda/block.cuh"
#include "histogram/orders.h"

namespace highway_ext::histogram::cuda {

struct Level {
  int fan;  // splitters in a part
  int parts_in_row;
  int64_t count;     // of samples in a row
  int mean_bucket;   // at the last level
  int64_t span;      // samples that a block takes at a time
  const void* keys;  // the last level's splitters, of which this one has every `stride`-th
  int stride;
  uint32_t* ends;  // [parts, classes]: counts, and once they are totalled, where each class ends
  uint32_t* starts;
  uint32_t* cursors;              // where a class's next sample goes
  const uint32_t* parent_starts;  // These two are the level before's, or null.
  const uint32_t* parent_ends;
  const uint32_t* first_starts;  // the first level's

  HIGHWAY_INLINE int classes() const { return 2 * fan; }
  HIGHWAY_INLINE bool is_first() const { return parent_ends == nullptr; }

  __device__ uint32_t place_of(int part, int index) const { return part * classes() + index; }
  __device__ int row_of(int part) const { return part / parts_in_row; }
  __device__ Span span_of(int part) const {
    return is_first() ? Span{0, count} : Span{parent_starts[2 * part], parent_ends[2 * part]};
  }
  __device__ uint32_t taking_part(int row) const {
    return first_starts[place_of(row, classes() - 1)];
  }

  // Splitter -1 is the last of the part before.
  template <typename Key>
  __device__ Key splitter(int part, int index) const {
    return static_cast<const Key*>(
        keys)[static_cast<uint32_t>((part * fan + index + 1) * stride - 1)];
  }

  // Turns a part's counts into its classes' places. A whole block calls it, before the scatter.
  __device__ void total(int part) const {
    const int64_t first = place_of(part, 2 * threadIdx.x);
    const bool exists = threadIdx.x < fan;
    const uint2 counts = exists ? *reinterpret_cast<const uint2*>(ends + first) : uint2{};
    const uint32_t start = span_of(part).begin + sum_before(counts.x + counts.y);
    if (!exists) return;
    starts[first] = cursors[first] = start;
    ends[first] = starts[first + 1] = cursors[first + 1] = start + counts.x;
    ends[first + 1] = start + counts.x + counts.y;
  }
  int total_threads() const { return round_up(fan, kWarpSize); }
};

// Finds a key's class in one part, from tables in shared memory.
//
// Equal *cells* span the splitters' values, and a table gives each cell's first splitter. So the
// search takes only as many steps as the most crowded cell needs, which is mostly one. Any
// distribution is classified rightly, since a key's cell never falls as the key rises.
template <typename Order>
class Classifier {
  using Key = typename Order::Key;
  static constexpr int kCellsForEach = 8;
  static constexpr int kKeysForEach = 3;  // A search may look past the last splitter.

 public:
  HIGHWAY_INLINE static int shared_bytes(int fan) {
    return round_up<int>(fan * kKeysForEach * sizeof(Key) + (fan * kCellsForEach + 3) * 2, 16);
  }

  // The whole block calls this, with a thread for each splitter. It synchronises.
  __device__ Classifier(const Level& level, int part) : fan_(level.fan) {
    __shared__ int most_in_a_cell;
    const int own = threadIdx.x, last_cell = fan_ * kCellsForEach + 1;
    const Key splitter = own < fan_ ? level.splitter<Key>(part, own) : kLargest;
    if (own < fan_) {
      splitters()[own] = splitter;
      for (int i = 1; i < kKeysForEach; ++i) splitters()[own + i * fan_] = kLargest;
    }
    if (own == 0) most_in_a_cell = 1;
    const int real = __syncthreads_count(splitter != kLargest);
    lowest_ = splitters()[0];
    low_ = value_of_key<Order>(lowest_);
    scale_ = __fdividef(
        1, static_cast<float>(value_of_key<Order>(splitters()[max(real - 1, 0)])) - low_);
    cells_ = last_cell - 1;
    const int cell = cell_of(splitter);
    if (own < real) {
#pragma unroll 4
      for (int i = own > 0 ? cell_of(splitters()[own - 1]) + 1 : 0; i <= cell; ++i)
        firsts()[i] = own;
    }
    const int rest = real > 0 ? cell_of(splitters()[real - 1]) + 1 : 0;
#pragma unroll 1
    for (int i = rest + own; i <= last_cell; i += blockDim.x) firsts()[i] = real;
    __syncthreads();
    if (own < real && cell > 0 && own > firsts()[cell]) {
      atomicMax(&most_in_a_cell, own + 1 - firsts()[cell]);
    }
    __syncthreads();
    first_step_ = 1 << (31 - __clz(most_in_a_cell));
  }

  // The batch's searches go in step, so that their loads overlap.
  __device__ __forceinline__ void classify(const typename Order::Entry (&entries)[kBatchSize],
                                           uint32_t taking_part,
                                           uint32_t (&found)[kBatchSize]) const {
    Key keys[kBatchSize];
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) {
      keys[i] = Order::key(entries[i]);
      found[i] = firsts()[cell_of(keys[i], Order::value(entries[i]))];
    }
    int step = first_step_;
#pragma unroll 1
    do {
      const Key* ahead = splitters() + step - 1;
#pragma unroll
      for (int i = 0; i < kBatchSize; ++i) {
        if (ahead[found[i]] < keys[i]) found[i] += step;
      }
    } while ((step >>= 1) > 0);
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) {
      const uint32_t own = 2 * found[i] + (splitters()[found[i]] == keys[i]);
      found[i] = taking_part >> i & 1 ? own : 2 * fan_ - 1;
    }
  }

 private:
  static constexpr Key kLargest = ~Key{0};

  // Cell 0 is for keys up to the first splitter, which a ReLU's zeros repeat many times.
  __device__ int cell_of(Key key, float value) const {
    constexpr float kShift = 0x1p23F;  // Adding it leaves the floor in the low bits.
    const float shifted = __fmaf_rd(__saturatef((value - low_) * scale_), cells_, kShift + 1);
    return key <= lowest_ ? 0 : __float_as_int(shifted) - __float_as_int(kShift);
  }
  __device__ int cell_of(Key key) const { return cell_of(key, value_of_key<Order>(key)); }

  __device__ static Key* splitters() { return dynamic_shared<Key>(); }
  __device__ uint16_t* firsts() const {
    return dynamic_shared<uint16_t>(fan_ * kKeysForEach * sizeof(Key));
  }

  int fan_;
  Key lowest_;
  float low_, scale_, cells_;
  int first_step_;
};

}  // namespace highway_ext::histogram::cuda
