// Sorts each row of a reference.
//
// A short row is ranked by one block. A long row is scattered straight into the result. That puts
// the samples that equal a splitter in their final places, and each bucket is then sorted in place.
#include "histogram/cuda/bucket.cuh"
#include "histogram/cuda/partition.cuh"
#include "histogram/cuda/scatter.cuh"

namespace highway_ext::histogram::cuda {
namespace {

template <typename Real>
__device__ __forceinline__ void store_in_order(const Ranker<ValueOrder<Real>>& ranker,
                                               Real* values) {
  ranker.template rank_all</*kStable=*/true>([&](int, const auto& places, const auto& ranks) {
#pragma unroll
    for (int i = 0; i < Ranker<ValueOrder<Real>>::kAtOnce; ++i) {
      values[ranks[i] - 1] = ranker.entry(places[i]);
    }
  });
}

__device__ void store_summary(double* summary, int64_t row, uint32_t count) {
  if (threadIdx.x < 2) summary[2 * row + threadIdx.x] = threadIdx.x == 0 ? count : 0;
}

template <typename Real>
__global__ void __launch_bounds__(kMaxRankerThreads, 3)
    histogram_sort_rows(const HIGHWAY_GRID_CONSTANT Samples samples, Real* table, double* summary) {
  Ranker<ValueOrder<Real>> ranker;
  uint32_t places[kBatchSize];
  group_row(ranker, samples, blockIdx.x, places);
  Real* values = table + blockIdx.x * samples.count;
  store_in_order(ranker, values);
  for (uint32_t i = ranker.count() + threadIdx.x; i < samples.count; i += blockDim.x) {
    values[i] = NAN;
  }
  store_summary(summary, blockIdx.x, ranker.count());
}

__global__ void __launch_bounds__(kMaxThreads)
    histogram_total_classes(ClassCounts classes, double* summary) {
  classes.total(blockIdx.x);
  store_summary(summary, blockIdx.x, classes.taking_part(blockIdx.x));
}

template <typename Real>
__global__ void __launch_bounds__(kMaxThreads)
    histogram_scatter_values(const HIGHWAY_GRID_CONSTANT Samples samples,
                             Classes<Bits<Real>> classes, Real* table) {
  scatter<ValueOrder<Real>, /*kTiesToo=*/true>(
      samples, classes, table + blockIdx.y * samples.count, [](auto&&...) {}, [](auto&&...) {});
}

template <typename Real>
__global__ void __launch_bounds__(kMaxRankerThreads, 3)
    histogram_sort_buckets(Classes<Bits<Real>> classes, Real* table, int64_t row_length) {
  const uint32_t start = classes.start_of(blockIdx.y, 2 * blockIdx.x);
  const uint32_t count = classes.ends_of(blockIdx.y)[2 * blockIdx.x] - start;
  Real* values = table + blockIdx.y * row_length + start;
  if (count < 2) return;
  if (count > kBatchSize * blockDim.x) return sort_in_place<ValueOrder<Real>>(values, count);
  prefetch_later_bucket(table, gridDim.y * row_length, values - table, count);
  Ranker<ValueOrder<Real>> ranker;
  uint32_t places[kBatchSize];
  group_bucket(ranker, classes, values, count, places);
  store_in_order(ranker, values);
}

template <typename Real>
void sort_long_rows(const Samples& samples, Real* table, double* summary, const Context& context) {
  using Block = Ranker<ValueOrder<Real>>;
  const auto partition = partition_for<ValueOrder<Real>>(samples, context);
  const auto& classes = partition.classes;
  Launch(samples.rows, threads_for(classes.size(), kMaxThreads), context.stream)
      .run(histogram_total_classes, ClassCounts(classes), summary);
  Launch(partition.blocks, partition.threads, context.stream)
      .with_shared(partition.scatter_bytes)
      .run(histogram_scatter_values<Real>, samples, classes, table);
  const int threads = Block::most_threads(context);
  Launch(dim3(classes.splitter_count, samples.rows), threads, context.stream)
      .with_shared(Block::shared_bytes(threads))
      .run(histogram_sort_buckets<Real>, classes, table, samples.count);
}

}  // namespace

template class Partition<ValueOrder<float>>;
template class Partition<ValueOrder<double>>;

void sort(const SortArgs& args, const CudaContext& cuda_context) {
  const Context context(cuda_context);
  const Samples& samples = args.samples;
  const Sorted& sorted = args.sorted;
  dispatch_real(is_wide(samples.values.type), [&](auto real) {
    using Real = decltype(real);
    using Block = Ranker<ValueOrder<Real>>;
    const int threads = threads_for(samples.count, Block::most_threads(context));
    const bool fits = samples.count <= threads * kBatchSize;
    const int64_t most_rows = fits ? kMaxBlocks : kMaxGridRows;
    for (int64_t row = 0; row < samples.rows; row += most_rows) {
      const Samples chunk = samples.chunk(row, most_rows);
      Real* table = static_cast<Real*>(sorted.table) + row * samples.count;
      if (fits) {
        Launch(chunk.rows, threads, context.stream)
            .with_shared(Block::shared_bytes(threads))
            .run(histogram_sort_rows<Real>, chunk, table, sorted.summary + 2 * row);
      } else {
        sort_long_rows(chunk, table, sorted.summary + 2 * row, context);
      }
    }
  });
}

}  // namespace highway_ext::histogram::cuda
