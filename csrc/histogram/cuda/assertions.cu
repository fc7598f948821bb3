// Asserts what validity.h refuses. These run only for calls that could have such a value.
#include <algorithm>

#include "histogram/cuda/block.cuh"
#include "histogram/orders.h"
#include "histogram/validity.h"

namespace highway_ext::histogram::cuda {
namespace {

constexpr int kThreads = 256;

// The first item of a thread, and the step to its next.
__device__ int64_t first_item() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }
__device__ int64_t item_step() { return int64_t{gridDim.x} * kThreads; }

Launch over(int64_t items, const CudaContext& context) {
  const int64_t most = 8 * current_device().multiprocessors;
  return {static_cast<unsigned>(std::min(ceil_div(items, kThreads), most)), kThreads,
          context.stream};
}

__global__ void histogram_assert_int64(const HIGHWAY_GRID_CONSTANT Samples samples,
                                       bool is_reference) {
  const View& view = samples.values;
  for (int64_t item = first_item(); item < samples.rows * samples.count; item += item_step()) {
    const int64_t offset = view.rows(item / samples.count) + view.samples(item % samples.count);
    const long long sample = static_cast<const int64_t*>(view.data)[offset];
    if (is_reference) {
      HIGHWAY_DEVICE_CHECK(survives_double(sample),
                           "reference holds an int64 beyond 2^53, which float64 would round",
                           "reference holds %lld\n", sample);
    } else {
      HIGHWAY_DEVICE_CHECK(survives_double(sample),
                           "x holds an int64 beyond 2^53, which float64 would round",
                           "x holds %lld\n", sample);
    }
  }
}

// Only a call with a mask needs this pass. In the others, the matching kernels find a NaN.
template <typename Real>
__global__ void histogram_assert_no_nan(const HIGHWAY_GRID_CONSTANT Samples unmasked) {
  for (int64_t item = first_item(); item < unmasked.rows * unmasked.count; item += item_step()) {
    const int64_t row = item / unmasked.count;
    const Real sample = RowReader<Real>(unmasked, row).read_one(item % unmasked.count);
    assert_no_nan(sample == sample, row);
  }
}

__global__ void histogram_assert_counts(const double* counts, int64_t rows, int64_t bins,
                                        const double* summary) {
  for (int64_t item = first_item(); item < rows * bins; item += item_step()) {
    HIGHWAY_DEVICE_CHECK(is_count(counts[item]), "Histogram: counts must be finite and at least 0",
                         "Histogram: counts holds %g\n", counts[item]);
    if (item >= rows) continue;
    const double low = summary[2 * item], high = summary[2 * item + 1];
    HIGHWAY_DEVICE_CHECK(is_finite(low) && is_finite(high) && low <= high,
                         "Histogram: low and high must be finite, with low <= high",
                         "Histogram: low is %g, and high is %g\n", low, high);
  }
}

__global__ void histogram_assert_demands(const HIGHWAY_GRID_CONSTANT Reference reference,
                                         int64_t rows, Demands demands) {
  for (int64_t row = first_item(); row < rows; row += item_step()) {
    const Quantiles quantiles(reference, row);
    if (quantiles.empty()) continue;
    HIGHWAY_DEVICE_CHECK(!holds_nodata(quantiles, demands),
                         "match_histograms: reference was made without nodata, and may count it. "
                         "Give nodata to prepare_reference or histogram too.",
                         "match_histograms: nodata is %g\n", demands.nodata);
    const Interval reach = reach_of(quantiles);
    HIGHWAY_DEVICE_CHECK(!flattens(reach, reference.whole, demands.integers),
                         "match_histograms: the result's integer dtype would flatten reference. "
                         "Pass a dtype= that holds its values, or scale it.",
                         "match_histograms: reference has a row from %g to %g\n", reach.low,
                         reach.high);
  }
}

}  // namespace

void assert_int64(const Samples& samples, bool is_reference, const CudaContext& context) {
  over(samples.rows * samples.count, context).run(histogram_assert_int64, samples, is_reference);
}

void assert_holds_no_nan(const Samples& unmasked, const CudaContext& context) {
  dispatch_real(is_wide(unmasked.values.type), [&](auto real) {
    over(unmasked.rows * unmasked.count, context)
        .run(histogram_assert_no_nan<decltype(real)>, unmasked);
  });
}

void assert_counts(const double* counts, int64_t rows, int64_t bins, const double* summary,
                   const CudaContext& context) {
  over(rows * bins, context).run(histogram_assert_counts, counts, rows, bins, summary);
}

void assert_demands(const Reference& reference, int64_t rows, const Demands& demands,
                    const CudaContext& context) {
  over(rows, context).run(histogram_assert_demands, reference, rows, demands);
}

}  // namespace highway_ext::histogram::cuda
