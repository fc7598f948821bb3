// Gives the GPU kernels torch's current stream and its caching allocator.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAStream.h>

#include <memory>

#include "common/cuda/context.h"

namespace highway_ext {

inline cudaStream_t current_stream() { return c10::cuda::getCurrentCUDAStream(); }

// Allocates on the current device. The pointer may be dropped as soon as the last kernel that uses
// the memory has been queued on the current stream.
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
