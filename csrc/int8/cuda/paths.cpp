#include "int8/cuda/paths.h"

#include <algorithm>
#include <atomic>

namespace highway_ext::int8::cuda {
namespace {

std::atomic<Tier> highest_tier{Tier::kHopper};
std::atomic<int> forced_columns{0};
std::atomic<bool> is_cramped{false};
std::atomic<bool> has_run{false};
std::atomic<Kernel> latest{};

}  // namespace

Context::Context(const CudaContext& context)
    : CudaContext(context), device(current_device()), cramped(is_cramped) {
  device.tier = std::min<Tier>(device.tier, highest_tier);
  if (cramped) device.multiprocessors = 2;
  if (const int forced = forced_columns; forced > 0) columns = forced;
}

void force(Tier tier, std::optional<int> columns, bool cramped) {
  highest_tier = tier;
  forced_columns = columns.value_or(0);
  is_cramped = cramped;
}

void record_kernel(Kernel kernel) {
  latest = kernel;
  has_run = true;
}

std::optional<Kernel> last_kernel() {
  return has_run ? std::optional(latest.load()) : std::nullopt;
}

}  // namespace highway_ext::int8::cuda
