#include "rnn/cuda/paths.h"

#include <array>
#include <atomic>

namespace highway_ext::rnn::cuda {
namespace {

using SharedPath = std::atomic<std::optional<Path>>;
static_assert(SharedPath::is_always_lock_free);

SharedPath forced{};
std::array<SharedPath, 2> taken{};
std::atomic<bool> forced_one_replica{false};
std::atomic<bool> forced_in_turn{false};

std::optional<Plan> forced_plan(Path path, Pass pass, const Layer& layer, bool tf32) {
  Device device = current_device();
  const std::optional<Plan> plan = plan_path(path, pass, layer, device, tf32);
  if (!plan || !forced_one_replica || !is_persistent(path)) return plan;
  device.multiprocessors = plan->blocks;
  device.resident_clusters.fill(1);
  return plan_path(path, pass, layer, device, tf32);
}

}  // namespace

void force_path(std::optional<Path> path, bool one_replica) {
  forced = path;
  forced_one_replica = one_replica;
}

void force_in_turn(bool in_turn) { forced_in_turn = in_turn; }

std::optional<Path> last_path(Pass pass) { return taken[static_cast<int>(pass)]; }

std::optional<Plan> choose_plan(Pass pass, const Layer& layer, bool tf32) {
  const std::optional<Path> path = forced;
  const std::optional<Plan> plan = path ? forced_plan(*path, pass, layer, tf32)
                                        : plan_fastest(pass, layer, current_device(), tf32);
  if (plan) taken[static_cast<int>(pass)] = plan->path;
  return plan;
}

std::optional<Plan> fallback_plan(Pass pass) {
  if (forced.load()) return std::nullopt;
  taken[static_cast<int>(pass)] = Path::kStepwise;
  return stepwise_plan();
}

bool fit_side_by_side(const Plan& plan, const Layer& layer) {
  // With fewer steps, forking and joining cost the host more than the card gains.
  constexpr int kFewestSteps = 16;
  return is_persistent(plan.path) && layer.steps >= kFewestSteps && !forced_in_turn &&
         2 * int64_t{plan.replicas} * plan.blocks <= current_device().multiprocessors;
}

}  // namespace highway_ext::rnn::cuda
