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

}  // namespace

void run(const Layer& layer, const CudaContext& context) {
  const auto* pool = std::get_if<AveragePoolArgs>(&layer);
  if (pool != nullptr && suits_blocks(*pool)) return average_in_blocks(*pool, context);
  plan(layer, [&](const auto& operation) {
    Launch(ceil_div(operation.items, kThreads), kThreads, context.stream)
        .with_dependent_launch()
        .run(for_each_item<std::decay_t<decltype(operation)>>, operation);
  });
}

}  // namespace highway_ext::int8::layers::cuda
