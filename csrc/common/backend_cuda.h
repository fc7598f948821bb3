// Lends torch's stream and memory to the GPU kernels, which know nothing of torch.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include <memory>

namespace highway_ext {

inline cudaStream_t current_stream() { return c10::cuda::getCurrentCUDAStream(); }

// Makes a Backend's entry of a function that also takes a stream.
template <auto kFunction, typename Args>
void in_current_stream(const Args& args) {
  kFunction(args, current_stream());
}

// On the current device. It may be dropped as soon as its last use is in the current stream.
inline std::shared_ptr<void> allocate_scratch(size_t bytes) {
  const auto owner =
      std::make_shared<c10::DataPtr>(c10::cuda::CUDACachingAllocator::get()->allocate(bytes));
  return {owner, owner->get()};
}

}  // namespace highway_ext
