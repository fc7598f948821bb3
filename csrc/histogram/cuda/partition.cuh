// Cuts rows that are too long for one block into buckets that a Ranker can take.
//
// Splitters come from a sorted sample of each row, and one pass counts the classes that they make.
// The caller then totals those, scatters the samples, and ranks each bucket.
#pragma once

#include "histogram/cuda/classes.cuh"
#include "histogram/cuda/ranker.cuh"

namespace highway_ext::histogram::cuda {

// With this many samples for each bucket, its size varies by 16%, and about one in 200 overflows.
inline constexpr int kOversampling = 40;
// As few as this are drawn, if that lets one block sort all that is drawn from a row.
inline constexpr int kLeastOversampling = 28;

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

template <typename Order>
__global__ void histogram_pick_splitters(Sorted drawn, int oversampling,
                                         Classes<typename Order::Key> classes) {
  using Key = typename Order::Key;
  const int64_t row = blockIdx.y, index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= classes.splitter_count) return;
  const auto* values = static_cast<const typename Order::Real*>(drawn.table) +
                       row * classes.splitter_count * oversampling;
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
  const int64_t place = row * classes.splitter_count + index;
  classes.splitters[place] = splitter;
  reinterpret_cast<uint2*>(classes.ends)[place] = {};
}

template <typename Order>
__global__ void __launch_bounds__(kMaxThreads)
    histogram_count_classes(const HIGHWAY_GRID_CONSTANT Samples samples,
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
        count_one(counts, found[i], i < batch.size, found[i] % 2);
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

// Finds the splitters of at most kMaxGridRows long rows, and counts their classes.
template <typename Order>
class Partition {
  using Key = typename Order::Key;
  using Real = typename Order::Real;

 public:
  // A bucket's block ranks at most `capacity` entries, and an entry takes `entry_bytes`.
  Partition(const Samples& samples, int capacity, int entry_bytes, const Context& context);

  Classes<Key> classes{};
  dim3 blocks;  // of the scatter
  int threads;
  int scatter_bytes;  // of shared memory

 private:
  static constexpr int kThreads = 256;
  static constexpr int kFewSplitters = 256;

  void pick_splitters(const Samples& samples, const Context& context) const;

  std::shared_ptr<Key> splitters_;
  std::shared_ptr<uint32_t> counters_;
};

template <typename Order>
Partition<Order>::Partition(const Samples& samples, int capacity, int entry_bytes,
                            const Context& context) {
  const int count =
      ceil_div(samples.count, context.cramped ? 2 * capacity : capacity * kFillSixteenths / 16);
  const size_t total = samples.rows * count;
  splitters_ = context.allocate<Key>(total);
  counters_ = context.allocate<uint32_t>(4 * total);
  classes.splitter_count = count;
  classes.splitters = splitters_.get();
  classes.ends = counters_.get();
  classes.cursors = counters_.get() + 2 * total;
  classes.local = true;
  classes.local =
      !context.cramped && classes.shared_bytes() <= context.device.shared_bytes - kFixedSharedBytes;
  // A tile should have several samples for each class that it reserves room in.
  threads = classes.local && count > kFewSplitters ? kMaxThreads : kMaxThreads / 2;
  const int tile = threads * kBatchSize;
  const int staging_bytes = tile * (entry_bytes + 4) + 4 * classes.size();
  classes.staged =
      classes.local && 2 * count <= tile &&
      classes.shared_bytes() + staging_bytes <= context.device.shared_bytes - kFixedSharedBytes;
  scatter_bytes = classes.shared_bytes() + (classes.staged ? staging_bytes : 0);
  classes.span = span_length(samples, tile, 4 * kMaxThreads / threads, context.device);
  blocks = dim3((samples.count - 1) / classes.span + 1, samples.rows);

  pick_splitters(samples, context);
  Launch(blocks, threads, context.stream)
      .with_shared(classes.shared_bytes())
      .run(histogram_count_classes<Order>, samples, classes);

  // Short spans keep the blocks that run together near each other in the row, so that neighbours
  // in a bucket are near each other too. A span only has to be long enough to repay loading the
  // tables.
  classes.span = std::min<int64_t>(classes.span, tile * (count > kFewSplitters ? 4 : 2));
  blocks.x = (samples.count - 1) / classes.span + 1;
}

template <typename Order>
void Partition<Order>::pick_splitters(const Samples& samples, const Context& context) const {
  const int fitting =
      Ranker<ValueOrder<Real>>::most_threads(context) * kBatchSize / classes.splitter_count;
  const int oversampling =
      fitting < kLeastOversampling ? kOversampling : std::min(fitting, kOversampling);
  const int count = classes.splitter_count * oversampling;
  const auto values = context.allocate<Real>(2 * samples.rows * count);
  const auto summary = context.allocate<double>(2 * samples.rows);
  Launch(dim3(ceil_div(count, kThreads), samples.rows), kThreads, context.stream)
      .run(histogram_draw<Real>, samples, values.get(), count);

  const Element type = sizeof(Real) == 4 ? Element::kFloat32 : Element::kFloat64;
  const View view{values.get(), type, {1, {}, {count}}, {1, {}, {1}}};
  const Sorted drawn{values.get() + samples.rows * count, summary.get()};
  sort({{view, /*mask=*/{}, /*nodata=*/NAN, /*first_row=*/0, samples.rows, count}, drawn}, context);
  Launch(dim3(ceil_div(classes.splitter_count, kThreads), samples.rows), kThreads, context.stream)
      .run(histogram_pick_splitters<Order>, drawn, oversampling, classes);
}

// These are compiled once, in sort.cu.
extern template class Partition<ValueOrder<float>>;
extern template class Partition<ValueOrder<double>>;

// A KeepOrder has the same keys as a ValueOrder, so the two share their kernels.
template <typename Order>
auto partition_for(const Samples& samples, const Context& context) {
  using KeyOrder = std::conditional_t<Order::kSplit, Order, ValueOrder<typename Order::Real>>;
  return Partition<KeyOrder>(samples, Ranker<Order>::most_threads(context) * kBatchSize,
                             sizeof(typename Order::Entry), context);
}

}  // namespace highway_ext::histogram::cuda
