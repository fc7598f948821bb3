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
using Sorter = Ranker<ValueOrder<Real>>;

template <typename Real>
__device__ __forceinline__ void store_in_order(Sorter<Real>& sorter, Real* values) {
  sorter.sort();
  const uint32_t count = sorter.count();
  sorter.each_batch([&](int first) {
    const uint32_t start = sorter.position_of(first);
    const int left = count - start;
    const Real* const from = sorter.entries() + start;
    Real* const to = values + start;
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) {
      if (i * kWarpSize < left) to[i * kWarpSize] = from[i * kWarpSize];
    }
  });
}

__device__ void store_summary(double* summary, int64_t row, uint32_t count) {
  if (threadIdx.x < 2) summary[2 * row + threadIdx.x] = threadIdx.x == 0 ? count : 0;
}

template <typename Real>
__global__ void __launch_bounds__(Sorter<Real>::kMostThreads, Sorter<Real>::kResidentBlocks)
    histogram_sort_rows(const HIGHWAY_GRID_CONSTANT Samples samples, Real* table, double* summary) {
  Sorter<Real> sorter(samples.count);
  spread_row(sorter, samples, blockIdx.x, [](const auto&) {});
  Real* values = table + blockIdx.x * samples.count;
  store_in_order(sorter, values);
#pragma unroll 1
  for (uint32_t i = sorter.count() + threadIdx.x; i < samples.count; i += blockDim.x)
    values[i] = NAN;
  store_summary(summary, blockIdx.x, sorter.count());
}

__global__ void histogram_total_classes(Level level, double* summary) {
  level.total(blockIdx.x);
  if (!level.is_first()) return;
  __syncthreads();
  store_summary(summary, blockIdx.x, level.taking_part(blockIdx.x));
}

template <typename Real>
__global__ void __launch_bounds__(Sorter<Real>::kMostThreads, Sorter<Real>::kResidentBlocks)
    histogram_sort_buckets(Level level, Real* table) {
  const Bucket own(level);
  Real* values = table + own.offset(level);
  if (own.count < 2) return;
  if (own.overflows<ValueOrder<Real>>()) {
    const Real* sorted = sorted_copy<ValueOrder<Real>>(values, own.count, values);
    for (uint64_t i = threadIdx.x; i < own.count; i += blockDim.x) values[i] = sorted[i];
    return;
  }
  prefetch_later_bucket(table, level, own);
  Sorter<Real> sorter(own.count);
  spread_bucket(sorter, level, values, own);
  store_in_order(sorter, values);
}

template <typename Real>
void sort_long_rows(const Samples& samples, Real* table, double* summary, const Context& context) {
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
  const int threads = Sorter<Real>::threads_for(Sorter<Real>::capacity(context));
  Launch(Bucket::blocks_for(last, samples.rows), threads, context.stream)
      .with_shared(Sorter<Real>::shared_bytes(threads))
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
    const bool fits = samples.count <= Sorter<Real>::capacity(context);
    const int64_t most_rows =
        fits ? kMaxBlocks
             : kMaxGridRows / Partition<ValueOrder<Real>>::shape_for(samples.count, context)
                                  .most_parts_in_row();
    for (int64_t row = 0; row < samples.rows; row += most_rows) {
      const Samples chunk = samples.chunk(row, most_rows);
      Real* table = static_cast<Real*>(sorted.table) + row * samples.count;
      if (fits) {
        const int threads = Sorter<Real>::threads_for(samples.count);
        Launch(chunk.rows, threads, context.stream)
            .with_shared(Sorter<Real>::shared_bytes(threads))
            .run(histogram_sort_rows<Real>, chunk, table, sorted.summary + 2 * row);
      } else {
        sort_long_rows(chunk, table, sorted.summary + 2 * row, context);
      }
    }
  });
}

}  // namespace highway_ext::histogram::cuda
