// The *classes* that splitters cut a long row into.
//
// The even class 2j is the bucket between splitters j - 1 and j, and the odd class 2j + 1 is the
// samples equal to splitter j. Those need no ranking, however many they are, so ties cannot
// overflow a bucket. The last splitter is the largest key, and its odd class is the samples that
// take no part.
#pragma once

#include "histogram/cuda/block.cuh"
#include "histogram/orders.h"

namespace highway_ext::histogram::cuda {

// The average size of a bucket, in sixteenths of what one block can rank.
inline constexpr int kFillSixteenths = 11;

// The classes' sizes. A kernel that needs no more than these is compiled once for all key types.
struct ClassCounts {
  int splitter_count;
  uint32_t* ends;     // [rows, classes]: counts, and later their prefix sums
  uint32_t* cursors;  // [rows, classes]: where a class's next sample goes

  HIGHWAY_INLINE int size() const { return 2 * splitter_count; }
  HIGHWAY_INLINE int absent_class() const { return size() - 1; }

  __device__ uint32_t* ends_of(int64_t row) const { return ends + row * size(); }
  __device__ uint32_t start_of(int64_t row, int index) const {
    return index > 0 ? ends_of(row)[index - 1] : 0;
  }
  __device__ uint32_t taking_part(int64_t row) const { return start_of(row, absent_class()); }

  // Turns the counts into prefix sums and cursors. A whole block calls it, before the scatter.
  __device__ void total(int64_t row) const {
    accumulate_in_place(ends_of(row), size());
    for (int i = threadIdx.x; i < size(); i += blockDim.x) {
      cursors[row * size() + i] = start_of(row, i);
    }
  }
};

template <typename Key>
struct Classes : ClassCounts {
  bool local;      // whether a block keeps its tables in shared memory
  bool staged;     // whether it groups a tile there too, so that its stores are coalesced
  int64_t span;    // samples for each block of a pass
  Key* splitters;  // [rows, splitter_count]

  HIGHWAY_INLINE int shared_bytes() const {
    return local ? round_up<int>(splitter_count * (sizeof(Key) + 8), 16) : 0;
  }
};

// A block's view of its row's tables.
template <typename Order>
class Classifier {
  using Key = typename Order::Key;

 public:
  __device__ Classifier(const Classes<Key>& classes, int64_t row)
      : classes_(classes), splitters_(classes.splitters + row * classes.splitter_count) {
    if (!classes.local) return;
    for (int i = threadIdx.x; i < classes.splitter_count; i += blockDim.x) {
      dynamic_shared<Key>()[i] = splitters_[i];
    }
    for (int i = threadIdx.x; i < classes.size(); i += blockDim.x) counters()[i] = 0;
    __syncthreads();
  }

  // These exist only if the tables are in shared memory.
  __device__ uint32_t* counters() const {
    return dynamic_shared<uint32_t>(classes_.splitter_count * sizeof(Key));
  }

  __device__ __forceinline__ void classify(const Batch<typename Order::Real>& batch,
                                           uint32_t (&found)[kBatchSize]) const {
    Key keys[kBatchSize];
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) {
      keys[i] = batch.takes_part(i) ? Order::key(Order::entry(batch.values[i], batch.position(i)))
                                    : ~Key{0};
    }
    classes_.local ? search(dynamic_shared<Key>(), keys, found) : search(splitters_, keys, found);
  }

 private:
  // The batch's searches go in step, so that their loads overlap.
  __device__ __forceinline__ void search(const Key* splitters, const Key (&keys)[kBatchSize],
                                         uint32_t (&found)[kBatchSize]) const {
    const auto at = [](const Key* base, uint32_t bytes) {
      return *reinterpret_cast<const Key*>(reinterpret_cast<const char*>(base) + bytes);
    };
    uint32_t bytes[kBatchSize] = {};  // Counting in bytes saves a multiplication at every step.
    for (uint32_t left = classes_.splitter_count; left > 1; left -= left / 2) {
#pragma unroll
      for (int i = 0; i < kBatchSize; ++i) {
        if (at(splitters + left / 2 - 1, bytes[i]) < keys[i]) bytes[i] += left / 2 * sizeof(Key);
      }
    }
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) {
      const uint32_t found_class =
          bytes[i] / (sizeof(Key) / 2) + (at(splitters, bytes[i]) == keys[i]);
      found[i] = keys[i] == ~Key{0} ? classes_.absent_class() : found_class;
    }
  }

  const Classes<Key>& classes_;
  const Key* splitters_;
};

}  // namespace highway_ext::histogram::cuda
