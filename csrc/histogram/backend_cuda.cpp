#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include <atomic>

#include "histogram/backend.h"
#include "histogram/cuda/kernels.h"

namespace highway_ext::histogram {
namespace {

std::atomic<bool> is_cramped{false};

std::shared_ptr<void> allocate(size_t bytes) {
  const auto owner =
      std::make_shared<c10::DataPtr>(c10::cuda::CUDACachingAllocator::get()->allocate(bytes));
  return {owner, owner->get()};
}

template <auto kFunction, typename... Arguments>
void in_context(Arguments... arguments) {
  kFunction(arguments...,
            {c10::cuda::getCurrentCUDAStream(), current_device(), is_cramped, allocate});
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
