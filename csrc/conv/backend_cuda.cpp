#include <c10/cuda/CUDAStream.h>

#include <atomic>

#include "common/cuda/device.h"
#include "common/memory_cuda.h"
#include "conv/cuda/kernels.h"
#include "conv/paths_cuda.h"

namespace highway_ext::conv {
namespace {

std::atomic<std::optional<cuda::Kernel>> forced{std::nullopt};
std::atomic<std::optional<cuda::Kernel>> latest{std::nullopt};

}  // namespace

void convolve_on_cuda(const Args& args) {
  latest = cuda::convolve(args, {c10::cuda::getCurrentCUDAStream(),
                                 current_device().multiprocessors, forced, allocate_scratch});
}

void force_kernel(std::optional<cuda::Kernel> kernel) { forced = kernel; }

std::optional<cuda::Kernel> last_kernel() { return latest; }

}  // namespace highway_ext::conv
