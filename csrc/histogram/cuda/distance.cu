// The mean squared distance between two dense tensors, and its gradient.
//
// Each block sums its tiles, and a second launch sums the blocks. The order is fixed, so a card
// always gives the same result.
#include "histogram/cuda/block.cuh"

namespace highway_ext::histogram::cuda {
namespace {

constexpr int kThreads = 256, kTile = kThreads * kBatchSize;
constexpr int kMostSums = kMaxThreads;

// Returns this thread's differences in the tile from `first` on, with zeros past the end.
__device__ __forceinline__ void subtract(const DistanceArgs& args, int64_t first,
                                         float (&differences)[kBatchSize]) {
#pragma unroll
  for (int i = 0; i < kBatchSize; ++i) {
    const int64_t at = first + i * kThreads + threadIdx.x;
    differences[i] = at < args.count ? args.x[at] - args.target[at] : 0;
  }
}

// Only the first thread gets the result.
__device__ __forceinline__ double sum_in_block(double value) {
  __shared__ double of_warps[kMaxThreads / kWarpSize];
  const auto sum_in_warp = [&] {
#pragma unroll
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
      value += __shfl_xor_sync(~0u, value, distance);
    }
  };
  sum_in_warp();
  if (threadIdx.x % kWarpSize == 0) of_warps[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return 0;
  value = threadIdx.x < blockDim.x / kWarpSize ? of_warps[threadIdx.x] : 0;
  sum_in_warp();
  return value;
}

__global__ void __launch_bounds__(kThreads) histogram_sum_squares(DistanceArgs args, double* sums) {
  double sum = 0;
  for (int64_t first = int64_t{blockIdx.x} * kTile; first < args.count;
       first += gridDim.x * kTile) {
    float differences[kBatchSize], squares = 0;
    subtract(args, first, differences);
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) squares += differences[i] * differences[i];
    sum += squares;
  }
  sum = sum_in_block(sum);
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

__global__ void __launch_bounds__(kMostSums)
    histogram_mean(DistanceArgs args, const double* sums, int blocks) {
  const double sum = sum_in_block(threadIdx.x < blocks ? sums[threadIdx.x] : 0);
  if (threadIdx.x == 0) *args.result = sum / args.count;
}

__global__ void __launch_bounds__(kThreads)
    histogram_distance_gradient(DistanceArgs args, float scale) {
  const int64_t first = int64_t{blockIdx.x} * kTile;
  const float grad = *args.grad;
  float differences[kBatchSize];
  subtract(args, first, differences);
#pragma unroll
  for (int i = 0; i < kBatchSize; ++i) {
    const int64_t at = first + i * kThreads + threadIdx.x;
    if (at < args.count) args.result[at] = scale * differences[i] * grad;
  }
}

}  // namespace

void distance(const DistanceArgs& args, const CudaContext& cuda_context) {
  const Context context(cuda_context);
  const int64_t tiles = ceil_div(args.count, kTile);
  if (args.grad != nullptr) {
    return Launch(tiles, kThreads, context.stream)
        .run(histogram_distance_gradient, args, static_cast<float>(2.0 / args.count));
  }
  const int blocks = std::min<int64_t>(tiles, kMostSums);
  const auto sums = context.allocate<double>(blocks);
  Launch(blocks, kThreads, context.stream).run(histogram_sum_squares, args, sums.get());
  Launch(1, round_up(blocks, kWarpSize), context.stream)
      .run(histogram_mean, args, sums.get(), blocks);
}

}  // namespace highway_ext::histogram::cuda
