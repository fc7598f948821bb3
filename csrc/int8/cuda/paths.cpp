#include "int8/cuda/paths.h"

#include <algorithm>
#include <atomic>

namespace highway_ext::int8::cuda {
namespace {

std::atomic<Generation> newest{Generation::kHopper};
std::atomic<int> forced_tile{-1};
std::atomic<bool> is_cramped{false};
std::atomic<bool> has_run{false};
std::atomic<Kernel> latest{};

}  // namespace

Context::Context(const CudaContext& context)
    : CudaContext(context),
      device(current_device()),
      generation(std::min<Generation>(best_generation(), newest)),
      cramped(is_cramped) {
  device.tier = tier_of(generation);
  if (cramped) device.multiprocessors = 2;
  if (const int forced = forced_tile; forced >= 0) tile = forced;
}

void force(Generation generation, std::optional<int> tile, bool cramped) {
  newest = generation;
  forced_tile = tile.value_or(-1);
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
