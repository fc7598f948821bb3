// Sorts each row of a reference.
//
// A short row is ranked by one block. A long row's last level scatters it straight into the
// result, where each bucket is then sorted in place. Ties with a splitter need only be filled in.
#include "histogram/cuda/bucket.cuh"
#include "histogram/cuda/partition.cuh"
#include "histogram/cuda/planar.cuh"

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

__global__ void histogram_total_classes(Level level, double* summary) {
  level.total(blockIdx.x);
  if (!level.is_first()) return;
  __syncthreads();
  store_summary(summary, blockIdx.x, level.taking_part(blockIdx.x));
}

template <typename Real>
__global__ void __launch_bounds__(kMaxRankerThreads, 3)
    histogram_sort_buckets(Level level, Real* table) {
  const Bucket own(level);
  Real* values = table + own.offset(level);
  if (own.count < 2) return;
  if (own.overflows()) {
    const Real* sorted = sorted_copy<ValueOrder<Real>>(values, own.count, values);
    for (uint64_t i = threadIdx.x; i < own.count; i += blockDim.x) values[i] = sorted[i];
    return;
  }
  prefetch_later_bucket(table, level, own);
  Ranker<ValueOrder<Real>> ranker;
  uint32_t places[kBatchSize];
  group_bucket(ranker, level, values, own.count, places);
  store_in_order(ranker, values);
}

template <typename Real>
void sort_long_rows(const Samples& samples, Real* table, double* summary, const Context& context) {
  using Block = Ranker<ValueOrder<Real>>;
  const Partition<ValueOrder<Real>> partition(samples, context);
  std::shared_ptr<Real> from;
  for (const Level& level : partition.levels) {
    const bool is_last = &level == &partition.levels.back();
    const auto to = is_last ? nullptr : context.allocate<Real>(samples.rows * samples.count);
    partition.count(level, from.get());
    Launch(samples.rows * level.parts_in_row, level.total_threads(), context.stream)
        .run(histogram_total_classes, level, summary);
    partition.scatter(level, {from.get(), is_last ? table : to.get(), table, {}});
    from = to;
  }
  const Level& last = partition.levels.back();
  const int threads = Block::most_threads(context);
  Launch(dim3(last.fan, samples.rows * last.parts_in_row), threads, context.stream)
      .with_shared(Block::shared_bytes(threads))
      .run(histogram_sort_buckets<Real>, last, table);
}

}  // namespace

void sort(const SortArgs& args, const CudaContext& cuda_context) {
  const Context context(cuda_context);
  const PlanarRows planar(args.samples, context);
  const Samples& samples = planar.samples;
  const Sorted& sorted = args.sorted;
  dispatch_real(is_wide(samples.values.type), [&](auto real) {
    using Real = decltype(real);
    using Block = Ranker<ValueOrder<Real>>;
    const int threads = threads_for(samples.count, Block::most_threads(context));
    const bool fits = samples.count <= threads * kBatchSize;
    const int64_t most_rows =
        fits ? kMaxBlocks
             : kMaxGridRows / Partition<ValueOrder<Real>>::shape_for(samples.count, context)
                                  .most_parts_in_row();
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
