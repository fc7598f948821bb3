// What a GPU kernel's launcher needs from torch, in a form that includes none of torch's headers.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>

namespace highway_ext {

struct CudaContext {
  cudaStream_t stream;
  // Allocates scratch memory on the current device. The pointer may be dropped as soon as the last
  // kernel that uses the memory has been queued on `stream`.
  std::shared_ptr<void> (*allocate)(size_t bytes);
};

}  // namespace highway_ext
