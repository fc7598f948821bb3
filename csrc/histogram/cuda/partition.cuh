// Cuts rows that are too long for one block into buckets that a Ranker can take.
//
// Splitters come from a sorted sample of each row. A row's samples fall into *classes*: the even
// class 2j is the bucket between splitters j - 1 and j, and the odd class 2j + 1 is the samples
// equal to splitter j. Those need no ranking, however many they are, so ties cannot overflow a
// bucket. The last splitter is the largest key, and its odd class is the samples that take no part.
//
// One pass counts the classes, and a second deals the samples out. A block counts in shared memory,
// and reserves room for a whole tile with one atomic a class. Tables that are too large for that
// stay in global memory.
#pragma once

#include "histogram/cuda/ranker.cuh"

namespace highway_ext::histogram::cuda {

// A bucket is on average 5/8 of what a block can rank. With this many samples for each, its size
// varies by 18%, and about one in 700 overflows.
inline constexpr int kOversampling = 32;

template <typename Key>
struct Classes {
  int splitter_count;
  bool local;         // whether a block keeps its tables in shared memory
  bool staged;        // whether it groups a tile there too, so that its stores are coalesced
  int64_t span;       // samples for each block of a pass
  Key* splitters;     // [rows, splitter_count]
  uint32_t* ends;     // [rows, classes]: counts, and later running counts
  uint32_t* cursors;  // [rows, classes]: how many of a class have been dealt

  HIGHWAY_INLINE int size() const { return 2 * splitter_count; }
  HIGHWAY_INLINE int absent_class() const { return size() - 1; }
  HIGHWAY_INLINE int shared_bytes() const {
    return local ? round_up<int>(splitter_count * (sizeof(Key) + 8), 16) : 0;
  }

  __device__ uint32_t* ends_of(int64_t row) const { return ends + row * size(); }
  __device__ uint32_t start_of(int64_t row, int index) const {
    return index > 0 ? ends_of(row)[index - 1] : 0;
  }
  __device__ uint32_t taking_part(int64_t row) const { return start_of(row, absent_class()); }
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

  // Only if the tables are local.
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
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) found[i] = 0;
    for (uint32_t left = classes_.splitter_count; left > 1; left -= left / 2) {
#pragma unroll
      for (int i = 0; i < kBatchSize; ++i) {
        if (splitters[found[i] + left / 2 - 1] < keys[i]) found[i] += left / 2;
      }
    }
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) {
      found[i] = keys[i] == ~Key{0} ? classes_.absent_class()
                                    : 2 * found[i] + (splitters[found[i]] == keys[i]);
    }
  }

  const Classes<Key>& classes_;
  const Key* splitters_;
};

// One sample from each of `count` equal stretches of a row, so that sorted or periodic rows are
// sampled fairly too.
template <typename Real>
__global__ void histogram_draw(HIGHWAY_ARGUMENT Samples samples, Real* drawn, uint32_t count) {
  const uint64_t index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= count) return;
  const uint64_t position =
      (index * samples.count + PositionHash::below(samples.count, index)) / count;
  drawn[blockIdx.y * uint64_t{count} + index] =
      RowReader<Real>(samples, blockIdx.y).read_one(position);
}

template <typename Order>
__global__ void histogram_pick_splitters(Sorted drawn, Classes<typename Order::Key> classes) {
  using Key = typename Order::Key;
  const int64_t row = blockIdx.y, index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= classes.splitter_count) return;
  const auto* values = static_cast<const typename Order::Real*>(drawn.table) +
                       row * classes.splitter_count * kOversampling;
  const uint32_t count = drawn.summary[2 * row], at = (index + 1) * kOversampling;

  Key splitter = ~Key{0};
  if (at < count) {
    if constexpr (Order::kSplit) {
      // Hashes are uniform, so a run of equal values is cut where the sample cuts it.
      const uint32_t start =
          first_where(0u, at, [&](uint32_t i) { return values[i] == values[at]; });
      const uint32_t end =
          first_where(at, count, [&](uint32_t i) { return values[i] != values[at]; });
      splitter = Order::join(values[at], (uint64_t{at - start} << 32) / (end - start));
    } else {
      splitter = ordered_bits(values[at]);
    }
  }
  const int64_t place = row * classes.splitter_count + index;
  classes.splitters[place] = splitter;
  reinterpret_cast<uint2*>(classes.ends)[place] = {};
  reinterpret_cast<uint2*>(classes.cursors)[place] = {};
}

template <typename Order>
__global__ void __launch_bounds__(kMaxThreads)
    histogram_count_classes(HIGHWAY_ARGUMENT Samples samples,
                            Classes<typename Order::Key> classes) {
  const Classifier<Order> classifier(classes, blockIdx.y);
  uint32_t* counts = classes.ends_of(blockIdx.y);
  const RowReader<typename Order::Real> reader(samples, blockIdx.y);
  Span::of_block(classes.span, samples.count).read(reader, [&](const auto& batch) {
    uint32_t found[kBatchSize];
    classifier.classify(batch, found);
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) {
      if (!classes.local) {
        claim(counts, found[i], i < batch.size, found[i] % 2);
      } else if (i < batch.size) {
        atomicAdd(classifier.counters() + found[i], 1u);
      }
    }
  });
  if (!classes.local) return;
  __syncthreads();
  for (int i = threadIdx.x; i < classes.size(); i += blockDim.x) {
    if (classifier.counters()[i] != 0) atomicAdd(counts + i, classifier.counters()[i]);
  }
}

// Deals the block's span into `entries`, the row's classes one after another. Without kTiesToo the
// odd classes' room is left alone, and leave(batch, i, class) is called for their samples instead.
// For the others, placed(position, index in entries) is.
template <typename Order, bool kTiesToo, typename Placed, typename Leave>
__device__ __forceinline__ void deal(const Samples& samples,
                                     const Classes<typename Order::Key>& classes,
                                     typename Order::Entry* entries, Placed placed, Leave leave) {
  using Entry = typename Order::Entry;
  const int64_t row = blockIdx.y;
  const Classifier<Order> classifier(classes, row);
  uint32_t* const cursors = classes.cursors + row * classes.size();
  uint32_t* const counters = classifier.counters();
  Entry* const staged = dynamic_shared<Entry>(classes.shared_bytes());
  uint32_t* const targets = reinterpret_cast<uint32_t*>(staged + kBatchSize * blockDim.x);
  uint32_t* const running = targets + kBatchSize * blockDim.x;
  constexpr int kStep = kTiesToo ? 1 : 2;
  const RowReader<typename Order::Real> reader(samples, row);

  Span::of_block(classes.span, samples.count).read(reader, [&](const auto& batch) {
    uint32_t found[kBatchSize], places[kBatchSize];
    classifier.classify(batch, found);
    const auto dealt = [&](int i) { return i < batch.size && (kTiesToo || found[i] % 2 == 0); };
    const auto entry = [&](int i) {
      return Order::entry(batch.takes_part(i) ? batch.values[i] : NAN, batch.position(i));
    };
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) {
      if (i < batch.size && !dealt(i)) leave(batch, i, found[i]);
    }
    if (!classes.local) {
#pragma unroll
      for (int i = 0; i < kBatchSize; ++i) {
        const uint32_t place = claim(cursors, found[i], dealt(i), /*crowded=*/true);
        if (!dealt(i)) continue;
        const uint32_t target = classes.start_of(row, found[i]) + place;
        entries[target] = entry(i);
        placed(batch.position(i), target);
      }
      return;
    }

#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) {
      places[i] = claim(counters, found[i], dealt(i), kTiesToo && found[i] % 2);
    }
    __syncthreads();
#pragma unroll 4
    for (int i = threadIdx.x * kStep; i < classes.size(); i += blockDim.x * kStep) {
      const uint32_t count = counters[i];
      if (classes.staged) running[i / kStep] = count;
      if (count != 0) counters[i] = atomicAdd(cursors + i, count) + classes.start_of(row, i);
    }
    classes.staged ? accumulate_in_place(running, classes.size() / kStep) : __syncthreads();
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) {
      if (!dealt(i)) continue;
      const uint32_t target = counters[found[i]] + places[i];
      placed(batch.position(i), target);
      if (classes.staged) {
        const uint32_t place = running[found[i] / kStep] - 1 - places[i];
        staged[place] = entry(i), targets[place] = target;
      } else {
        entries[target] = entry(i);
      }
    }
    __syncthreads();
    for (int i = threadIdx.x * kStep; i < classes.size(); i += blockDim.x * kStep) counters[i] = 0;
    if (classes.staged) {
      const uint32_t count = running[classes.size() / kStep - 1];
#pragma unroll 4
      for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) entries[targets[i]] = staged[i];
    }
    __syncthreads();
  });
}

// The safety net for a bucket that overflows: a bitonic sort in global memory, by one block. Every
// comparison points the same way, so the entries that would pad it to a power of two need not
// exist.
template <typename Order>
__device__ __noinline__ void sort_in_place(typename Order::Entry* entries, uint32_t count) {
  for (uint64_t run = 1; run < count; run *= 2) {
    for (uint64_t distance = run; distance > 0; distance /= 2) {
      for (uint64_t pair = threadIdx.x;; pair += blockDim.x) {
        const uint64_t low = 2 * pair - (pair & (distance - 1));
        if (low >= count) break;
        const uint64_t high = distance == run ? low ^ (2 * run - 1) : low + distance;
        if (high >= count) continue;
        const auto first = entries[low], second = entries[high];
        if (Order::key(second) < Order::key(first)) entries[low] = second, entries[high] = first;
      }
      __syncthreads();
    }
  }
}

// Groups this block's bucket, which must fit.
template <typename Order>
__device__ __forceinline__ void group_bucket(Ranker<Order>& ranker,
                                             const Classes<typename Order::Key>& classes,
                                             const typename Order::Entry* bucket, uint32_t count,
                                             uint32_t (&places)[kBatchSize]) {
  using Key = typename Order::Key;
  const Key* splitter =
      classes.splitters + blockIdx.y * int64_t{classes.splitter_count} + blockIdx.x;
  const Key low = blockIdx.x > 0 ? splitter[-1] : 0, high = splitter[0];
  typename Order::Entry entries[kBatchSize] = {};
  uint32_t present = 0;
#pragma unroll
  for (int i = 0; i < kBatchSize; ++i) {
    const uint32_t at = i * blockDim.x + threadIdx.x;
    if (at < count) entries[i] = bucket[at], present |= 1u << i;
  }
  if (ranker.group_evenly(entries, present, low, high, places)) return;
  const Key sample =
      threadIdx.x < kWarpSize ? Order::key(bucket[ranker.sample_position(count)]) : 0;
  ranker.group(entries, present, sample, places);
}

// Finds the splitters of at most kMaxGridRows long rows, and counts their classes.
template <typename Order>
class Partition {
  using Key = typename Order::Key;
  using Real = typename Order::Real;

 public:
  Partition(const Samples& samples, const Context& context) {
    const int capacity = Ranker<Order>::most_threads(context) * kBatchSize;
    const int count = ceil_div(samples.count, context.cramped ? capacity : capacity * 5 / 8);
    const size_t total = samples.rows * count;
    splitters_ = context.allocate<Key>(total);
    counters_ = context.allocate<uint32_t>(4 * total);
    classes = {
        count, true, false, 0, splitters_.get(), counters_.get(), counters_.get() + 2 * total};
    classes.local = !context.cramped &&
                    classes.shared_bytes() <= context.device.shared_bytes - kFixedSharedBytes;
    // A tile should have several samples for each class that it reserves room in.
    threads = classes.local && count > 256 ? kMaxThreads : kMaxThreads / 2;
    const int tile = threads * kBatchSize;
    const int staging_bytes = tile * (sizeof(typename Order::Entry) + 4) + 4 * classes.size();
    classes.staged =
        classes.local && 2 * count <= tile &&
        classes.shared_bytes() + staging_bytes <= context.device.shared_bytes - kFixedSharedBytes;
    dealing_bytes = classes.shared_bytes() + (classes.staged ? staging_bytes : 0);
    classes.span = span_length(samples, tile, 4 * kMaxThreads / threads, context.device);
    blocks = dim3((samples.count - 1) / classes.span + 1, samples.rows);

    pick_splitters(samples, context);
    Launch(blocks, threads, context.stream)
        .with_shared(classes.shared_bytes())
        .run(histogram_count_classes<Order>, samples, classes);

    // Short spans keep the blocks that run together near each other in the row, so that neighbours
    // in a bucket are near each other too. A span need only be worth loading the tables for.
    classes.span = std::min<int64_t>(classes.span, tile * (count > 256 ? 4 : 2));
    blocks.x = (samples.count - 1) / classes.span + 1;
  }

  Classes<Key> classes;
  dim3 blocks;  // that deal
  int threads;
  int dealing_bytes;  // of shared memory

 private:
  static constexpr int kThreads = 256;

  void pick_splitters(const Samples& samples, const Context& context) const {
    const int count = classes.splitter_count * kOversampling;
    const auto values = context.allocate<Real>(2 * samples.rows * count);
    const auto summary = context.allocate<double>(2 * samples.rows);
    Launch(dim3(ceil_div(count, kThreads), samples.rows), kThreads, context.stream)
        .run(histogram_draw<Real>, samples, values.get(), count);

    const Element type = sizeof(Real) == 4 ? Element::kFloat32 : Element::kFloat64;
    const View view{values.get(), type, {1, {}, {count}}, {1, {}, {1}}};
    const Sorted drawn{values.get() + samples.rows * count, summary.get()};
    sort({view, {}, NAN, 0, samples.rows, count}, drawn, context);
    Launch(dim3(ceil_div(classes.splitter_count, kThreads), samples.rows), kThreads, context.stream)
        .run(histogram_pick_splitters<Order>, drawn, classes);
  }

  std::shared_ptr<Key> splitters_;
  std::shared_ptr<uint32_t> counters_;
};

}  // namespace highway_ext::histogram::cuda
