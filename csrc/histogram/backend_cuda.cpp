#include <c10/cuda/CUDAStream.h>

#include <atomic>

#include "common/memory_cuda.h"
#include "histogram/backend.h"
#include "histogram/cuda/kernels.h"

namespace highway_ext::histogram {
namespace {

std::atomic<bool> is_cramped{false};

template <auto kFunction, typename... Arguments>
void in_context(Arguments... arguments) {
  kFunction(arguments...,
            {c10::cuda::getCurrentCUDAStream(), current_device(), is_cramped, allocate_scratch});
}

}  // namespace

const Backend& cuda_backend() {
  static const Backend backend{in_context<cuda::sort>, in_context<cuda::match_exactly>,
                               in_context<cuda::count>, in_context<cuda::match_by_bins>,
                               in_context<cuda::accumulate>};
  return backend;
}

void set_cramped(bool cramped) { is_cramped = cramped; }

}  // namespace highway_ext::histogram
