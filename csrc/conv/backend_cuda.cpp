#include <atomic>

#include "common/backend_cuda.h"
#include "common/cuda/device.h"
#include "conv/backend.h"
#include "conv/cuda/kernels.h"
#include "conv/paths_cuda.h"

namespace highway_ext::conv {
namespace {

std::atomic<std::optional<cuda::Kernel>> forced{std::nullopt};
std::atomic<std::optional<cuda::Kernel>> latest{std::nullopt};

void convolve_on_cuda(const ConvolveArgs& args) {
  latest = cuda::convolve(
      args, {current_stream(), current_device().multiprocessors, forced, allocate_scratch});
}

}  // namespace

const Backend& Backend::on_cuda() {
  static const Backend backend{convolve_on_cuda};
  return backend;
}

void force_kernel(std::optional<cuda::Kernel> kernel) { forced = kernel; }

std::optional<cuda::Kernel> last_kernel() { return latest; }

}  // namespace highway_ext::conv
