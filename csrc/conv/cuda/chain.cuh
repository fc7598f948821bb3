// The parts that all the convolution's kernels share: access to their tensors, and their launch.
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/numeric.cuh"
#include "common/cuda/tier.cuh"
#include "common/divisor.h"
#include "conv/cuda/launchers.h"

namespace highway_ext::conv::cuda {

// Adding -0 changes nothing, so it stands in for a bias that is absent.
template <typename T>
__device__ AccType<T> bias_of(const ConvolveArgs& args, int channel) {
  return args.bias ? to_acc(reinterpret_cast<const T*>(args.bias)[channel]) : AccType<T>(-0.0);
}

template <typename T>
__device__ T* elements(const Images& images) {
  return reinterpret_cast<T*>(images.data);
}

template <typename Params>
using KernelFunction = void (*)(Params);

template <typename Params>
void launch_plainly(KernelFunction<Params> kernel, int64_t blocks, dim3 threads,
                    cudaStream_t stream, Params params) {
  void* arguments[]{&params};
  const auto* entry = reinterpret_cast<const void*>(kernel);  // Old toolkits take no function.
  check_cuda(cudaLaunchKernel(entry, static_cast<unsigned>(blocks), threads, arguments, 0, stream),
             "launching a convolution's kernel");
}

// Calls `macro(name, type)` for each Dtype, in order.
#define HIGHWAY_FOR_EACH_DTYPE(macro) \
  macro(f16, __half) macro(bf16, __nv_bfloat16) macro(f32, float) macro(f64, double)

}  // namespace highway_ext::conv::cuda
