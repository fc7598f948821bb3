// Cuts rows that are too long for one block into buckets that a Ranker can take.
//
// Splitters come from a sorted sample of each row. At each level the caller then counts the
// classes, totals them, and scatters the buckets' samples.
#pragma once

#include <vector>

#include "histogram/cuda/classes.cuh"

namespace highway_ext::histogram::cuda {

// Where a scatter records each sample's index among the entries. Strides count 32-bit words.
struct Indices {
  uint32_t* data;  // null to record none
  Indexer rows;
  int64_t first_row;
  int stride;

  __device__ uint32_t* of_row(int row) const { return data + rows(first_row + row); }
};

// An entry is later replaced by its sample's result.
template <typename Entry>
using ResultIn = std::conditional_t<sizeof(Entry) == sizeof(float), float, double>;

template <typename Entry>
__device__ ResultIn<Entry>& result_in(Entry& entry) {
  return reinterpret_cast<ResultIn<Entry>&>(entry);
}

// Every buffer is [rows, count].
template <typename Entry>
struct Scatter {
  const Entry* from;  // the level before's entries; null at the first level
  Entry* to;          // Only the buckets are stored.
  // If this is not null, the odd classes' places in it are filled with their values, or with NaN.
  Entry* sorted;
  // A sample that equals a splitter gets the index of that class's first entry. One that takes no
  // part gets an entry of its own, with itself as the result.
  Indices indices;
};

struct PartitionShape {
  int fan;
  int depth;
  int threads;  // of a scatter

  int64_t most_parts_in_row() const {
    int64_t parts = 1;
    for (int level = 1; level < depth; ++level) parts *= fan;
    return parts;
  }
};

template <typename Order>
class Partition {
  using Key = typename Order::Key;
  using Entry = typename Order::Entry;

 public:
  static PartitionShape shape_for(int64_t count, const Context& context);

  // The last level has at most kMaxGridRows parts.
  Partition(const Samples& samples, const Context& context);

  void count(const Level& level, const Entry* from) const;
  void scatter(const Level& level, const Scatter<Entry>& buffers) const;

  // Returns the blocks of a pass in which each takes `span` samples of a part at a time.
  dim3 blocks_for(const Level& level, int64_t span) const;

  std::vector<Level> levels;

 private:
  void pick_splitters() const;

  const Samples& samples_;
  const Context& context_;
  const PartitionShape shape_;
  const int buckets_;  // in a row
  std::shared_ptr<Key> splitters_;
  std::shared_ptr<uint32_t> counters_;
};

// Calls visit(first, end) for each tile of this block's spans of its part.
template <typename Visit>
__device__ __forceinline__ void for_each_tile(const Span& part, int64_t span, Visit visit) {
  for (int64_t begin = part.begin + blockIdx.x * span; begin < part.end;
       begin += gridDim.x * span) {
    const int64_t end = min(begin + span, part.end);
    for (int64_t first = begin; first < end; first += kBatchSize * blockDim.x) visit(first, end);
  }
}

}  // namespace highway_ext::histogram::cuda
