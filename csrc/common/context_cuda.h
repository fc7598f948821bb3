// Lends torch's stream and memory to the GPU kernels, which know nothing of torch.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAStream.h>

#include <memory>

#include "common/cuda/context.h"

namespace highway_ext {

inline cudaStream_t current_stream() { return c10::cuda::getCurrentCUDAStream(); }

// On the current device. It may be dropped as soon as its last use is in the current stream.
inline std::shared_ptr<void> allocate_scratch(size_t bytes) {
  const auto owner =
      std::make_shared<c10::DataPtr>(c10::cuda::CUDACachingAllocator::get()->allocate(bytes));
  return {owner, owner->get()};
}

// Returns whether the current stream is being captured into a CUDA graph.
inline bool current_stream_is_capturing() {
  return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
}

inline CudaContext current_cuda_context() { return {current_stream(), allocate_scratch}; }

}  // namespace highway_ext
