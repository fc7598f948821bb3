// The kernel behind nearly every layer between convolutions: a thread does one item of an
// operation.
//
// Items share nothing, so there is no shared memory and no barrier. Each operation numbers its
// items so that neighbouring threads touch neighbouring bytes.
#include "common/cuda/context.h"
#include "common/cuda/launch.cuh"
#include "common/cuda/ptx.cuh"
#include "int8/layers/cuda/global_pool.h"
#include "int8/layers/plan.h"

namespace highway_ext::int8::layers::cuda {
namespace {

constexpr int kThreads = 128;

template <typename Operation>
__global__ void __launch_bounds__(kThreads)
    for_each_item(const HIGHWAY_GRID_CONSTANT Operation operation) {
  const uint32_t item = blockIdx.x * kThreads + threadIdx.x;
  ptx::griddepcontrol_launch_and_wait();
  if (item < operation.items) operation(item);
}

// Here an item takes several lanes, which add up by shuffles.
template <Element kType>
__global__ void __launch_bounds__(kThreads)
    layer_norm_kernel(const HIGHWAY_GRID_CONSTANT LayerNorm<kType> norm) {
  const int lanes = 1 << norm.lane_bits, lane = threadIdx.x & (lanes - 1);
  const uint32_t item = blockIdx.x * (kThreads >> norm.lane_bits) + (threadIdx.x >> norm.lane_bits);
  const uint32_t pixel = min(item, norm.items - 1);
  const auto over_lanes = [&](float total) {
    for (int gap = lanes / 2; gap > 0; gap /= 2) total += __shfl_xor_sync(~0u, total, gap);
    return norm.mean_of(total);
  };
  ptx::griddepcontrol_launch_and_wait();
  const int offset = lane * 2 * kNormRun * size_of(kType);
  if (offset < norm.args.input.channels * size_of(kType) && threadIdx.x < kWarpSize) {
    if (norm.args.weight) ptx::prefetch_l1(norm.args.weight + offset);
    if (norm.args.bias) ptx::prefetch_l1(norm.args.bias + offset);
  }
  const float mean = over_lanes(norm.sum(pixel, lane));
  const float variance = over_lanes(norm.squares(pixel, lane, mean));
  if (item == pixel) norm.write(pixel, lane, mean, variance);
}

template <typename Operation>
void launch(const Operation& operation, cudaStream_t stream) {
  Launch(ceil_div(operation.items, kThreads), kThreads, stream)
      .with_dependent_launch()
      .run(for_each_item<Operation>, operation);
}

template <Element kType>
void launch(const LayerNorm<kType>& norm, cudaStream_t stream) {
  Launch(ceil_div(norm.items, kThreads >> norm.lane_bits), kThreads, stream)
      .with_dependent_launch()
      .run(layer_norm_kernel<kType>, norm);
}

}  // namespace

void run(const Layer& layer, const CudaContext& context) {
  const auto* pool = std::get_if<AveragePoolArgs>(&layer);
  if (pool != nullptr && suits_blocks(*pool)) return average_in_blocks(*pool, context);
  plan(layer, [&](const auto& operation) { launch(operation, context.stream); });
}

}  // namespace highway_ext::int8::layers::cuda
