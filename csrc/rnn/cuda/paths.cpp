#include "rnn/cuda/paths.h"

#include <algorithm>
#include <array>
#include <atomic>

#include "common/cuda/turing.h"
#include "rnn/cuda/choice.h"

namespace highway_ext::rnn::cuda {
namespace {

using SharedPath = std::atomic<std::optional<Path>>;
static_assert(SharedPath::is_always_lock_free);

constexpr int kAnyCut = -1;

SharedPath forced{};
std::atomic<int> forced_cut{kAnyCut};
std::array<SharedPath, 2> taken{};
std::atomic<bool> forced_one_replica{false};
std::atomic<bool> forced_in_turn{false};

std::optional<Plan> first_with(int cut, const std::vector<Plan>& plans) {
  for (const Plan& plan : plans) {
    if (cut == kAnyCut || plan.cut == cut) return plan;
  }
  return std::nullopt;
}

std::optional<Plan> forced_plan(Path path, Pass pass, const Layer& layer, Target target) {
  const std::vector<Plan> plans = ranked_plans_on(path, pass, layer, target);
  int cut = forced_cut;
  // The two passes have different cuts.
  if (path == Path::kGrid && pass == Pass::kBackward && cut == kCountedCut) cut = 0;
  if (path == Path::kTiled || (path == Path::kCluster && pass == Pass::kBackward))
    cut = std::min(cut, static_cast<int>(plans.size()) - 1);
  std::optional<Plan> plan = first_with(cut, plans);
  if (!plan || !forced_one_replica || !is_persistent(path)) return plan;
  if (path == Path::kBlock) return first_with(/*cut=*/1, plans);
  if (path == Path::kTiled) {
    plan->blocks =
        std::min(plan->blocks, std::max(plan->products[0].splits, plan->products[1].splits) + 1);
    return plan;
  }
  target.device.multiprocessors = plan->blocks;
  target.device.resident_clusters.fill(1);
  return first_with(plan->cut, plans_on(path, pass, layer, target));
}

}  // namespace

void force_path(std::optional<Path> path, bool one_replica, std::optional<int> cut) {
  forced_cut = cut.value_or(kAnyCut);
  forced = path;
  forced_one_replica = one_replica;
}

void force_in_turn(bool in_turn) { forced_in_turn = in_turn; }

std::optional<Path> last_path(Pass pass) { return taken[static_cast<int>(pass)]; }

Target current_target(bool tf32, bool both_ways) {
  return {current_device(), has_turing_tensor_cores(), tf32, both_ways};
}

std::optional<Plan> choose_plan(Pass pass, const Layer& layer, const Target& target,
                                const std::function<Plan(const std::vector<Plan>&)>& pick) {
  const std::optional<Path> path = forced;
  const std::optional<Plan> plan =
      path ? forced_plan(*path, pass, layer, target) : pick(candidate_plans(pass, layer, target));
  if (plan) taken[static_cast<int>(pass)] = plan->path;
  return plan;
}

std::optional<Plan> fallback_plan(Pass pass) {
  if (forced.load()) return std::nullopt;
  taken[static_cast<int>(pass)] = Path::kStepwise;
  return stepwise_plan();
}

bool run_side_by_side(const Plan& plan, const Layer& layer) {
  return !forced_in_turn && fit_side_by_side(plan, layer, current_device());
}

}  // namespace highway_ext::rnn::cuda
