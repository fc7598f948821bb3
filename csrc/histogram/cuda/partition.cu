// The kernels that pick a row's splitters, count its classes, and scatter its samples to them.
//
// A scatter's block counts a tile in shared memory, reserves room with one atomic for each bucket,
// and groups the tile by bucket so that its stores are coalesced.
#include "histogram/cuda/partition.cuh"

#include <cmath>

#include "histogram/cuda/ranker.cuh"

namespace highway_ext::histogram::cuda {
namespace {

constexpr int kMostThreads = 512;  // and so the most splitters in a part
constexpr int kTilesInSpan = 4;    // of a scatter: enough to repay making the tables

// The average size of a last level's bucket, in sixteenths of what one block can rank. One that
// overflows takes ten times as long, so buckets are fuller only where that saves a level.
constexpr int kFill = 9, kMostFill = 11;
// With this many samples for each bucket, its size varies by 16%.
constexpr int kOversampling = 40;
// As few as this are drawn, if that lets one block sort all that is drawn from a row.
constexpr int kLeastOversampling = 28;

// One sample from each of `count` equal stretches of a row, so that sorted or periodic rows are
// sampled fairly too.
template <typename Real>
__global__ void histogram_draw(const HIGHWAY_GRID_CONSTANT Samples samples, Real* drawn,
                               uint32_t count) {
  const uint64_t index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= count) return;
  const uint64_t position =
      (index * samples.count + PositionHash::below(samples.count, index)) / count;
  drawn[blockIdx.y * uint64_t{count} + index] =
      RowReader<Real>(samples, blockIdx.y).read_one(position);
}

// It also zeroes four counts for each splitter, which is enough for all the levels.
template <typename Order>
__global__ void histogram_pick_splitters(Sorted drawn, int oversampling, int splitter_count,
                                         typename Order::Key* splitters, uint4* counts) {
  using Key = typename Order::Key;
  const int64_t row = blockIdx.y, index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= splitter_count) return;
  const auto* values =
      static_cast<const typename Order::Real*>(drawn.table) + row * splitter_count * oversampling;
  const uint32_t count = drawn.summary[2 * row], at = (index + 1) * oversampling;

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
  splitters[row * splitter_count + index] = splitter;
  counts[row * splitter_count + index] = {};
}

// Reads this thread's share of a tile of the block's part.
template <typename Order>
class TileReader {
  using Entry = typename Order::Entry;

 public:
  __device__ TileReader(const Samples& samples, const Entry* from, int row)
      : reader_(samples, row), from_(from != nullptr ? from + row * samples.count : nullptr) {}

  // The batch has values only at the first level. After that, every sample takes part.
  __device__ __forceinline__ Batch<typename Order::Real> read(int64_t first, int64_t end,
                                                              Entry (&entries)[kBatchSize]) const {
    const int64_t next = first + kBatchSize * blockDim.x;
    if (from_ == nullptr) {
      prefetch_batches(reader_, next, end);
      const auto batch = reader_.read(first + batch_start(), kWarpSize, end);
#pragma unroll
      for (int i = 0; i < kBatchSize; ++i) {
        entries[i] = Order::entry(batch.values[i], batch.position(i));
      }
      return batch;
    }
    if (next + threadIdx.x * kBatchSize < end)
      ptx::prefetch_l2(from_ + next + threadIdx.x * kBatchSize);
    const int left = min(end - first, int64_t{kBatchSize} * blockDim.x) - batch_start();
    const uint32_t start = first + batch_start(), present = batch_within(left);
    const Entry* own = from_ + start;
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) {
      entries[i] = i * kWarpSize < left ? own[i * kWarpSize] : Entry{};
    }
    return {{}, start, kWarpSize, __popc(present), present};
  }

 private:
  const RowReader<typename Order::Real> reader_;
  const Entry* from_;
};

template <typename Order>
__global__ void __launch_bounds__(kMostThreads, 2)
    histogram_count_classes(const HIGHWAY_GRID_CONSTANT Samples samples, Level level,
                            const typename Order::Entry* from) {
  const int part = blockIdx.y;
  const Span span = level.span_of(part);
  if (span.begin + blockIdx.x * level.span >= span.end) return;
  // One more count is for what lies past the end, since an atomic that may be skipped costs a
  // branch.
  uint32_t* counts = dynamic_shared<uint32_t>(Classifier<Order>::shared_bytes(level.fan));
  for (int i = threadIdx.x; i < level.classes(); i += blockDim.x) counts[i] = 0;
  const Classifier<Order> classifier(level, part);
  const TileReader<Order> reader(samples, from, level.row_of(part));
  for_each_tile(span, level.span, [&](int64_t first, int64_t end) {
    typename Order::Entry entries[kBatchSize];
    uint32_t found[kBatchSize];
    const auto batch = reader.read(first, end, entries);
    classifier.classify(entries, batch.taking_part, found);
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) {
      atomicAdd(counts + (i < batch.size ? found[i] : level.classes()), 1u);
    }
  });
  __syncthreads();
  for (int i = threadIdx.x; i < level.classes(); i += blockDim.x) {
    if (counts[i] != 0) atomicAdd(level.ends + level.place_of(part, i), counts[i]);
  }
}

// A scatter's shared memory, after the classifier's.
template <typename Order>
struct Stage {
  using Entry = typename Order::Entry;

  Entry* entries;      // [tile], grouped by bucket
  uint32_t* targets;   // [tile]: where each goes
  uint2* runs;         // [classes]: a bucket's start in the tile, and from there to its targets
  uint32_t* counters;  // [fan], and a spare one for each lane, which the odd classes use

  static int shared_bytes(int fan, int threads) {
    return Classifier<Order>::shared_bytes(fan) + threads * kBatchSize * (sizeof(Entry) + 4) +
           fan * (2 * sizeof(uint2) + 4) + kWarpSize * 4;
  }

  __device__ explicit Stage(int fan)
      : entries(dynamic_shared<Entry>(Classifier<Order>::shared_bytes(fan))),
        targets(reinterpret_cast<uint32_t*>(entries + kBatchSize * blockDim.x)),
        runs(reinterpret_cast<uint2*>(targets + kBatchSize * blockDim.x)),
        counters(reinterpret_cast<uint32_t*>(runs + 2 * fan)) {}
};

// Fills the places of odd classes that lie in the block's spans. A warp takes one class at a time.
template <typename Order>
__device__ void fill_ties(const Level& level, const Span& part, typename Order::Entry* sorted) {
  const bool exists = threadIdx.x < level.fan;
  const int64_t place = level.place_of(blockIdx.y, 2 * threadIdx.x + 1);
  const int64_t start = exists ? level.starts[place] : 0, end = exists ? level.ends[place] : 0;
  const auto value = value_of_key<Order>(  // The largest key's is NaN.
      exists ? level.splitter<typename Order::Key>(blockIdx.y, threadIdx.x) : 0);
  for (int64_t at = part.begin + blockIdx.x * level.span; at < part.end;
       at += gridDim.x * level.span) {
    const uint32_t first = max(start, at), last = min(end, at + level.span);
    for (unsigned lanes = __ballot_sync(~0u, first < last); lanes != 0; lanes &= lanes - 1) {
      const int lane = __ffs(lanes) - 1;
      const auto own = __shfl_sync(~0u, value, lane);
      const int64_t stop = __shfl_sync(~0u, last, lane);
      for (int64_t i = int64_t{__shfl_sync(~0u, first, lane)} + threadIdx.x % kWarpSize; i < stop;
           i += kWarpSize) {
        sorted[i] = own;
      }
    }
  }
}

template <typename Order>
__global__ void __launch_bounds__(kMostThreads, 2)
    histogram_scatter(const HIGHWAY_GRID_CONSTANT Samples samples, Level level,
                      const HIGHWAY_GRID_CONSTANT Scatter<typename Order::Entry> buffers) {
  using Entry = typename Order::Entry;
  __shared__ uint32_t staged;
  const int part = blockIdx.y, row = level.row_of(part);
  const Span span = level.span_of(part);
  if (span.begin + blockIdx.x * level.span >= span.end) return;
  const Stage<Order> stage(level.fan);
  const bool has_bucket = threadIdx.x < level.fan;
  const int64_t own_class = level.place_of(part, 2 * threadIdx.x);
  if (has_bucket) {
    stage.counters[threadIdx.x] = 0;
    stage.runs[2 * threadIdx.x + 1] = {0, level.starts[own_class + 1]};
  }
  if constexpr (!Order::kSplit) {
    if (buffers.sorted != nullptr)
      fill_ties<Order>(level, span, buffers.sorted + row * level.count);
  }
  const Classifier<Order> classifier(level, part);
  const TileReader<Order> reader(samples, buffers.from, row);
  Entry* const to = ptx::keep_in_register(buffers.to + row * level.count);
  uint32_t* const indices = buffers.indices.data != nullptr ? buffers.indices.of_row(row) : nullptr;

  for_each_tile(span, level.span, [&](int64_t first, int64_t end) {
    Entry entries[kBatchSize];
    uint32_t found[kBatchSize], places[kBatchSize];
    const auto batch = reader.read(first, end, entries);
    classifier.classify(entries, batch.taking_part, found);
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) {
      const uint32_t spare = level.fan + threadIdx.x % kWarpSize;
      places[i] = atomicAdd(stage.counters + (found[i] % 2 == 0 ? found[i] / 2 : spare), 1u);
    }
    const uint32_t absent = ~batch.taking_part & ((1u << batch.size) - 1);
    if (absent != 0 && indices != nullptr) {
      uint32_t index =
          atomicAdd(level.cursors + level.place_of(part, level.classes() - 1), __popc(absent));
#pragma unroll
      for (int i = 0; i < kBatchSize; ++i) {
        if ((absent >> i & 1) == 0) continue;
        result_in(to[index]) = batch.values[i];
        indices[batch.position(i)] = index++;
      }
    }
    __syncthreads();

    const uint32_t count = has_bucket ? stage.counters[threadIdx.x] : 0;
    const uint32_t target = count != 0 ? atomicAdd(level.cursors + own_class, count) : 0;
    const uint32_t start = sum_before(count);
    if (has_bucket) {
      stage.counters[threadIdx.x] = 0;
      stage.runs[2 * threadIdx.x] = {start, target - start};
    }
    if (threadIdx.x == blockDim.x - 1) staged = start + count;
    __syncthreads();

    const uint32_t total = staged;
    uint2 runs[kBatchSize];
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) runs[i] = stage.runs[found[i]];
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) {
      const uint32_t place = runs[i].x + (found[i] % 2 == 0 ? places[i] : 0);
      places[i] = place + runs[i].y;
      if (found[i] % 2 == 0) stage.entries[place] = entries[i], stage.targets[place] = places[i];
    }
    if (indices != nullptr) {
      const int stride = buffers.indices.stride;
      uint32_t* const own = ptx::keep_in_register(indices + int64_t{batch.first} * stride);
#pragma unroll
      for (int i = 0; i < kBatchSize; ++i) {
        if (batch.takes_part(i)) own[i * kWarpSize * stride] = places[i];
      }
    }
    __syncthreads();
    const int left = total - batch_start();
    if (left <= 0) return;
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) {
      places[i] = (stage.targets + batch_start())[i * kWarpSize];
      entries[i] = (stage.entries + batch_start())[i * kWarpSize];
    }
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) {
      if (i * kWarpSize < left) to[places[i]] = entries[i];
    }
  });
}

}  // namespace

template <typename Order>
PartitionShape Partition<Order>::shape_for(int64_t count, const Context& context) {
  int threads = kMostThreads;
  while (Stage<Order>::shared_bytes(threads, threads) >
         context.device.shared_bytes - kFixedSharedBytes) {
    threads /= 2;
  }
  const int capacity = Ranker<Order>::capacity(context);
  const int most = context.cramped ? 3 : threads;
  const auto is_enough = [&](int fan, int depth, int fill) {
    return std::pow(fan, depth) * (context.cramped ? 3 * capacity : capacity * fill / 16) >= count;
  };
  int depth = 1;
  while (!is_enough(most, depth, kMostFill)) ++depth;
  const int fan = first_where(2, most, [&](int fan) { return is_enough(fan, depth, kFill); });
  return {fan, depth, threads};
}

template <typename Order>
Partition<Order>::Partition(const Samples& samples, const Context& context)
    : samples_(samples),
      context_(context),
      shape_(shape_for(samples.count, context)),
      buckets_(shape_.most_parts_in_row() * shape_.fan),
      splitters_(context.allocate<Key>(samples.rows * buckets_)),
      counters_(context.allocate<uint32_t>(3 * 4 * samples.rows * buckets_)) {
  const int64_t table = 4 * samples.rows * buckets_;
  uint32_t* next = counters_.get();
  for (int parts = 1; parts < buckets_; parts *= shape_.fan) {
    const Level* parent = levels.empty() ? nullptr : &levels.back();
    const Level level{.fan = shape_.fan,
                      .parts_in_row = parts,
                      .count = samples.count,
                      .mean_bucket = static_cast<int>(samples.count / buckets_),
                      .span = kTilesInSpan * kBatchSize * shape_.threads,
                      .keys = splitters_.get(),
                      .stride = buckets_ / parts / shape_.fan,
                      .ends = next,
                      .starts = next + table,
                      .cursors = next + 2 * table,
                      .parent_starts = parent != nullptr ? parent->starts : nullptr,
                      .parent_ends = parent != nullptr ? parent->ends : nullptr,
                      .first_starts = counters_.get() + table};
    levels.push_back(level);
    next += samples.rows * parts * level.classes();
  }
  pick_splitters();
}

// A part that is larger than expected gives its blocks several spans.
template <typename Order>
dim3 Partition<Order>::blocks_for(const Level& level, int64_t span) const {
  const int64_t mean = ceil_div(level.count, level.parts_in_row);
  const int64_t expected = level.is_first() ? mean : mean + mean / 8;
  return dim3((expected - 1) / span + 1, samples_.rows * level.parts_in_row);
}

template <typename Order>
void Partition<Order>::count(const Level& level, const Entry* from) const {
  Samples parts = samples_;
  parts.rows *= level.parts_in_row, parts.count = ceil_div(level.count, level.parts_in_row);
  Level counting = level;
  counting.span = span_length(parts, kBatchSize * kMostThreads, 8, context_.device);
  Launch(blocks_for(level, counting.span), kMostThreads, context_.stream)
      .with_shared(Classifier<Order>::shared_bytes(level.fan) +
                   (level.classes() + 1) * sizeof(uint32_t))
      .run(histogram_count_classes<Order>, samples_, counting, from);
}

template <typename Order>
void Partition<Order>::scatter(const Level& level, const Scatter<Entry>& buffers) const {
  Launch(blocks_for(level, level.span), shape_.threads, context_.stream)
      .with_shared(Stage<Order>::shared_bytes(level.fan, shape_.threads))
      .run(histogram_scatter<Order>, samples_, level, buffers);
}

template <typename Order>
void Partition<Order>::pick_splitters() const {
  using Real = typename Order::Real;
  constexpr int kThreads = 256;
  const int64_t rows = samples_.rows;
  const int fitting = Ranker<ValueOrder<Real>>::capacity(context_) / buckets_;
  const int oversampling =
      fitting < kLeastOversampling ? kOversampling : std::min(fitting, kOversampling);
  const int count = buckets_ * oversampling;
  const auto values = context_.allocate<Real>(2 * rows * count);
  const auto summary = context_.allocate<double>(2 * rows);
  Launch(dim3(ceil_div(count, kThreads), rows), kThreads, context_.stream)
      .run(histogram_draw<Real>, samples_, values.get(), count);

  const Element type = sizeof(Real) == 4 ? Element::kFloat32 : Element::kFloat64;
  const View view{values.get(), type, {1, {}, {count}}, {1, {}, {1}}};
  const Sorted drawn{values.get() + rows * count, summary.get()};
  sort({{view, /*mask=*/{}, /*nodata=*/NAN, /*first_row=*/0, rows, count}, drawn}, context_);
  Launch(dim3(ceil_div(buckets_, kThreads), rows), kThreads, context_.stream)
      .run(histogram_pick_splitters<Order>, drawn, oversampling, buckets_, splitters_.get(),
           reinterpret_cast<uint4*>(counters_.get()));
}

template class Partition<ValueOrder<float>>;
template class Partition<ValueOrder<double>>;
template class Partition<SplitOrder<float>>;
template class Partition<SplitOrder<double>>;

}  // namespace highway_ext::histogram::cuda
