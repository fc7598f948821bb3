// The one kernel behind every layer between convolutions: a thread does one item of an operation.
//
// Items share nothing, so there is no shared memory and no barrier. Each operation numbers its
// items so that neighbouring threads touch neighbouring bytes.
#include "common/cuda/launch.cuh"
#include "common/cuda/ptx.cuh"
#include "int8/layers/cuda/kernels.h"
#include "int8/layers/plan.h"

namespace highway_ext::int8::layers::cuda {
namespace {

constexpr int kThreads = 128;

template <typename Operation>
__global__ void __launch_bounds__(kThreads) for_each_item(const Operation operation) {
  const uint32_t item = blockIdx.x * kThreads + threadIdx.x;
  ptx::follow_previous_kernel();
  if (item < operation.items) operation(item);
}

}  // namespace

void run(const Layer& layer, cudaStream_t stream) {
  plan(layer, [stream](auto operation) {
    Launch(ceil_div(operation.items, kThreads), kThreads, stream)
        .overlapping()
        .run(for_each_item<decltype(operation)>, operation);
  });
}

}  // namespace highway_ext::int8::layers::cuda
