#include "rnn/cuda/choice.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace highway_ext::rnn::cuda {
namespace {

// Outside a CUDA graph, the host needs this many microseconds for a step's two launches.
constexpr double kLaunches = 10;
// A plan is worth timing unless it is expected to take this many times as long as the best.
constexpr double kMostTimedRatio = 3;

// A card's work for each multiprocessor is counted as a multiple of what it is with this many.
constexpr double kUsualMultiprocessors = 132;

// One row of h, in KB.
double row_size(const Layer& layer) { return layer.hidden / 1024.0 * size_of(layer.dtype); }

Terms stepwise_terms(const Layer& layer, const Device& device) {
  const double share = kUsualMultiprocessors / device.multiprocessors;
  const double weights = row_size(layer) * layer.hidden / 1024;
  const double states = row_size(layer) * layer.batch / 1024;
  return {1, share * weights, share * states, share * weights * layer.batch / 1024};
}

Terms cluster_or_bulk_terms(const Plan& plan, const Layer& layer) {
  const double tiles = plan.path == Path::kBulk ? plan.tiles * plan.groups : plan.tiles;
  return {1, row_size(layer), tiles, tiles * row_size(layer)};
}

Terms grid_terms(const Plan& plan, Pass pass) {
  const double tiles = plan.tiles, handoffs = plan.is_alone() ? 0 : plan.pool > 1 ? 2 : 1;
  const double products = plan.height * plan.slices / 100.0;  // of a warp
  const double spilled = plan.spilled_bytes / 1e5;
  // The round trips to L2 that a warp makes one after another, for an operand.
  const double polls = pass == Pass::kForward ? ceil_div(plan.slices, kPolledSlices)
                       : plan.pool > 1        ? plan.pool * plan.groups
                                              : 0;
  const double queued = std::max(tiles - 2, 0.0);  // One tile works while the other is handed on.
  return {1,      handoffs, products,         plan.partials / 8.0, polls,
          queued, tiles,    tiles * products, tiles * polls,       tiles * spilled};
}

bool overlaps_its_partner(const Plan& plan, const Layer& layer, const Device& device) {
  return fit_side_by_side(plan, layer, device) &&
         (plan.path != Path::kCluster ||
          2 * plan.replicas <= device.resident_clusters[plan.blocks]);
}

double cost_of(const Plan& plan, Pass pass, const Layer& layer, const Target& target) {
  const Terms terms = terms_of(plan, pass, layer, target.device);
  const Terms& rates = rates_of(target.device.tier, plan, pass);
  double time = std::inner_product(terms.begin(), terms.end(), rates.begin(), 0.0);
  if (plan.path == Path::kStepwise) time = std::max(time, kLaunches);
  return target.both_ways && !overlaps_its_partner(plan, layer, target.device) ? 2 * time : time;
}

// Returns the grid plans that crowd a direction into half of the card, to leave room for the other.
std::vector<Plan> crowded_plans(Pass pass, const Layer& layer, const Target& target) {
  Target half = target;
  half.device.multiprocessors /= 2;
  std::vector<Plan> plans;
  for (const Plan& plan : plans_on(Path::kGrid, pass, layer, half)) {
    const bool is_crowded = plan.tiles * plan.rounds > 1;
    if (is_crowded && fit_side_by_side(plan, layer, target.device)) plans.push_back(plan);
  }
  return plans;
}

// The direct path saves launches. It pays for that in traffic from L2, since each tile of rows and
// each step reads the weights again, and each block reads its rows' operands.
bool pays_directly(const Plan& plan, const Layer& layer, const Device& device) {
  constexpr double kSpareMegabytes = 24, kSpareForEachStep = 16;
  constexpr int kMostWaves = 4;
  const double column = 1e-6 * layer.cell.gates * layer.hidden * size_of(layer.dtype);
  const double input = column * layer.features, recurrent = column * layer.hidden;
  const double reads = plan.replicas + 1.0 * layer.batch / (kDirectUnits * layer.cell.gates);
  const double extra = layer.steps * ((input + recurrent) * reads - recurrent) - input;
  return extra <= kSpareMegabytes + kSpareForEachStep * layer.steps &&
         (plan.replicas == 1 ||
          int64_t{plan.replicas} * plan.blocks <= int64_t{kMostWaves} * device.multiprocessors);
}

// Returns the plans that the rates apply to, the quickest first, down to `most_ratio` of its cost.
std::vector<Plan> ranked(const std::vector<Plan>& plans, Pass pass, const Layer& layer,
                         const Target& target, double most_ratio = INFINITY) {
  std::vector<std::pair<double, size_t>> costs;  // Equal ones keep their order.
  costs.reserve(plans.size());
  for (const Plan& plan : plans)
    costs.emplace_back(cost_of(plan, pass, layer, target), costs.size());
  std::sort(costs.begin(), costs.end());
  std::vector<Plan> found;
  for (const auto& [cost, index] : costs) {
    if (cost > most_ratio * costs.front().first) break;
    found.push_back(plans[index]);
  }
  return found;
}

}  // namespace

bool fit_side_by_side(const Plan& plan, const Layer& layer, const Device& device) {
  // With fewer steps, forking and joining cost the host more than the card gains.
  constexpr int kFewestSteps = 16;
  return is_persistent(plan.path) && layer.steps >= kFewestSteps &&
         2 * int64_t{plan.replicas} * plan.blocks <= device.multiprocessors;
}

Terms terms_of(const Plan& plan, Pass pass, const Layer& layer, const Device& device) {
  if (!is_persistent(plan.path)) return stepwise_terms(layer, device);
  Terms terms =
      plan.path == Path::kGrid ? grid_terms(plan, pass) : cluster_or_bulk_terms(plan, layer);
  const int rounds = plan.path == Path::kCluster
                         ? ceil_div(plan.replicas, device.resident_clusters[plan.blocks])
                         : plan.rounds;
  for (double& term : terms) term *= rounds;
  return terms;
}

std::vector<Plan> ranked_plans_on(Path path, Pass pass, const Layer& layer, const Target& target) {
  return ranked(plans_on(path, pass, layer, target), pass, layer, target);
}

std::vector<Plan> candidate_plans(Pass pass, const Layer& layer, const Target& target) {
  const Device& device = target.device;
  std::vector<Plan> plans{stepwise_plan()};
  for (const Path path : {Path::kCluster, Path::kGrid, Path::kBulk}) {
    if (layer.steps == 1) break;  // Packing the weights would take longer than using them.
    for (const Plan& plan : plans_on(path, pass, layer, target)) plans.push_back(plan);
  }
  if (target.both_ways) {
    for (const Plan& plan : crowded_plans(pass, layer, target)) plans.push_back(plan);
  }
  plans = ranked(plans, pass, layer, target, kMostTimedRatio);

  if (pass == Pass::kBackward || layer.steps > kFewSteps) return plans;
  for (const Plan& direct : plans_on(Path::kDirect, pass, layer, target)) {
    plans.insert(pays_directly(direct, layer, device) ? plans.begin() : plans.end(), direct);
  }
  return plans;
}

}  // namespace highway_ext::rnn::cuda
