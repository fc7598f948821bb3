// Runs the CPU or the GPU version of a kernel, whichever suits a device.
#pragma once

#include <c10/core/Device.h>

#ifdef HIGHWAY_EXT_WITH_CUDA
#include "common/context_cuda.h"
#endif

namespace highway_ext {

// A function that only a CUDA build defines may be called inside `if constexpr (kWithCuda)`.
#ifdef HIGHWAY_EXT_WITH_CUDA
inline constexpr bool kWithCuda = true;
#else
inline constexpr bool kWithCuda = false;
#endif

// Runs the kernel that HIGHWAY_DECLARE_KERNEL (common/kernel.h) declared for `Args`. The caller has
// checked `device` and made it current. A GPU kernel is queued on the current stream.
template <typename Args>
void run_kernel([[maybe_unused]] c10::Device device, const Args& args) {
#ifdef HIGHWAY_EXT_WITH_CUDA
  if (device.is_cuda()) return run_on_cuda(args, current_cuda_context());
#endif
  run_on_cpu(args);
}

}  // namespace highway_ext
