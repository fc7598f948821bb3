#include "conv/cuda/paths.h"

#include <atomic>

#include "common/cuda/device.h"

namespace highway_ext::conv::cuda {
namespace {

using SharedKernel = std::atomic<std::optional<Kernel>>;
static_assert(SharedKernel::is_always_lock_free);

SharedKernel forced{std::nullopt};
SharedKernel latest{std::nullopt};

}  // namespace

void force_kernel(std::optional<Kernel> kernel) { forced = kernel; }

std::optional<Kernel> last_kernel() { return latest; }

Kernel choose_kernel(const ConvolveArgs& args) {
  const int multiprocessors = current_device().multiprocessors;
  const std::optional<Kernel> wanted = forced;
  const Kernel kernel =
      wanted && can_run(*wanted, args) ? *wanted : fastest_kernel(args, multiprocessors);
  latest = kernel;
  return kernel;
}

}  // namespace highway_ext::conv::cuda
