#include "rnn/cuda/choice.h"

#include <algorithm>
#include <cmath>
#include <functional>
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

// Weights beyond these come from DRAM at every step.
constexpr double kCachedMegabytes = 20;

// One row of h, in KB.
double row_size(const Layer& layer) { return layer.hidden / 1024.0 * size_of(layer.dtype); }

// A cell's products, as a multiple of the highway's.
double gate_share(const Layer& layer) { return 1.0 * layer.cell.gates / Highway::shape().gates; }

Terms stepwise_terms(const Layer& layer, const Device& device) {
  const double share = gate_share(layer) * kUsualMultiprocessors / device.multiprocessors;
  const bool has_projection = layer.proj_size > 0;
  const double depth =
      has_projection ? layer.proj_size * (1 + 1.0 / layer.cell.gates) : layer.hidden;
  const double weights = row_size(layer) * depth / 1024;
  const double states = layer.hidden / 512.0 * layer.batch / 1024;
  return {has_projection ? 2.0 : 1.0, share * weights, share * states,
          share * weights * layer.batch / 1024,
          std::max(layer.cell.gates * weights - kCachedMegabytes, 0.0) / 10};
}

// A multiprocessor holds as many blocks as it has registers for.
Terms row_terms(const Plan& plan, const Layer& layer, const Device& device) {
  constexpr int kRegisters = 1 << 16, kOtherRegisters = 56;
  const int threads = plan.groups * kGroupUnits * kRowTurns;
  const int weights = plan.height * plan.slices * kRowRunUnits / kRowTurns;
  const int each = ceil_div(plan.replicas, device.multiprocessors);
  const int resident = std::max(kRegisters / (threads * (weights + kOtherRegisters)), 1);
  const double waves = ceil_div(each, resident),
               warps = ceil_div(each * threads, kWarpgroupThreads);
  const double products = weights / 100.0, wide = size_of(layer.dtype) - 2;
  return {waves,        waves * products,         waves * wide, warps, warps * products,
          warps * wide, warps * gate_share(layer)};
}

// Returns how many of the block path's blocks a multiprocessor holds.
int resident_blocks(const Plan& plan, const Device& device) {
  return std::min(kBlockMostGroups / plan.groups, device.shared_bytes / plan.shared_bytes());
}

// Each of a multiprocessor's four schedulers has a few warps, which take turns.
Terms block_terms(const Plan& plan, const Layer& layer, const Device& device) {
  const int each = ceil_div(plan.replicas, device.multiprocessors),
            resident = resident_blocks(plan, device);
  const double waves = ceil_div(each, resident),
               warps = waves * ceil_div(std::min(each, resident) * plan.groups, 4);
  const double rows = 2.0 * plan.rows / kTileRows, products = plan.height * plan.slices / 100.0;
  return {waves,
          waves * rows,
          waves * products,
          warps,
          warps * rows,
          warps * products,
          each * plan.spilled_bytes / 1e5,
          each * rows * row_size(layer) * gate_share(layer),
          waves * (size_of(layer.dtype) - 2),
          waves * gate_share(layer)};
}

Terms cluster_terms(const Plan& plan, const Layer& layer) {
  const double tiles = plan.tiles, row = row_size(layer), spilled = plan.spilled_bytes / 1e5;
  const double products = plan.height * plan.slices * ceil_div(plan.mma_warps, 4) / 100.0;
  const double partials = plan.partial_bytes / 1e4;
  return {1,
          row,
          products,
          partials,
          spilled,
          tiles,
          tiles * row,
          tiles * products,
          tiles * partials,
          tiles * spilled,
          tiles * gate_share(layer),
          std::max(tiles - 2, 0.0)};
}

Terms bulk_terms(const Plan& plan, const Layer& layer) {
  const double tiles = plan.tiles * plan.groups;
  const double row = row_size(layer), gates = gate_share(layer), products = row * gates;
  const double rows =
      std::min(layer.batch, kBulkTileRows) * plan.blocks * plan.replicas * tiles / 1e4;
  return {1,
          row,
          tiles,
          tiles * row,
          gates,
          products,
          tiles * gates,
          tiles * products,
          rows * gates,
          layer.batch * row * gates / 1e3 / plan.rounds};
}

// With one tile of rows, a round starts only when the last has ended, so its items come in whole
// waves and its last cells are exposed. With many, the cells hide behind other tiles' products.
Terms tiled_terms(const Plan& plan, const Layer& layer) {
  Terms terms{};
  for (const TiledProduct& product : plan.products) {
    if (product.units == 0) break;
    const double share = 1.0 * plan.tiles * product.row_items() / plan.blocks;
    const double waves = plan.tiles == 1 ? std::ceil(share) : std::max(share, 1.0);
    const double exposed = plan.tiles == 1 ? 1 : std::clamp(2 - share, 0.0, 1.0);
    const double panels = waves * product.split_panels / 10;
    const double passes = ceil_div(product.split_rows, product.cell_rows());
    const double handoffs = product.splits > 1 ? 1 : 0;
    const double sums = plan.rows * product.columns / 1e4;
    const double megabytes =
        1e-6 * product.column_tiles * product.columns * product.panels * kPanelBytes;
    const double missed = std::max(megabytes - kCachedMegabytes, 0.0) / 10;
    const double partials = plan.tiles * product.row_items() * handoffs * sums / 100;
    // The operands and what the cells read and write push the weights out of L2.
    const double tokens = 1e-6 * layer.batch * product.panels * kPanelBytes +
                          layer.batch * row_size(layer) * gate_share(layer) / 100;
    const double spilt = std::max(megabytes + 2 * tokens - kCachedMegabytes, 0.0) / 10;
    const Terms own{exposed,
                    waves,
                    panels,
                    panels * (plan.rows + product.columns) / 256,
                    panels * round_up(plan.rows, kBulkTileRows) * product.columns / 1e4,
                    exposed * passes,
                    waves * passes,
                    exposed * handoffs,
                    waves * handoffs * sums,
                    waves * sums,
                    missed,
                    missed * ceil_div(plan.tiles, product.band),
                    missed * handoffs,
                    partials * partials,
                    plan.tiles * product.row_items() / kUsualMultiprocessors,
                    exposed * passes * gate_share(layer),
                    exposed * product.splits * handoffs * sums / plan.rows * 100,
                    spilt};
    std::transform(terms.begin(), terms.end(), own.begin(), terms.begin(), std::plus{});
  }
  return terms;
}

Terms grid_terms(const Plan& plan, Pass pass, const Layer& layer) {
  const double tiles = plan.tiles, handoffs = plan.pool > 1 ? 2 : 1;
  const double products = plan.height * plan.slices / 100.0;  // of a warp
  const double spilled = plan.spilled_bytes / 1e5;
  // The round trips to L2 that a warp makes one after another, for an operand.
  const int runs = plan.slices <= longest_run(plan.height, plan.is_split)
                       ? 1
                       : ceil_div(plan.slices, kPolledSlices);
  const double polls = pass == Pass::kForward ? runs : plan.pool > 1 ? plan.pool * plan.groups : 0;
  const double traffic =
      tiles * row_size(layer) * plan.blocks * plan.replicas / kUsualMultiprocessors;
  const double queued = std::max(tiles - 2, 0.0);  // One tile works while the other is handed on.
  return {1,
          handoffs,
          products,
          plan.partials / 8.0,
          polls,
          queued,
          tiles,
          tiles * products,
          tiles * polls,
          tiles * spilled,
          tiles * (plan.groups - 1),
          traffic,
          gate_share(layer) / plan.group_warps,
          (plan.groups - 1) * plan.partials / 8.0,
          1.0 / plan.group_warps};
}

bool overlaps_its_partner(const Plan& plan, const Layer& layer, const Device& device) {
  return fit_side_by_side(plan, layer, device) && launches_at_once(plan, device) >= 2;
}

double cost_of(const Plan& plan, Pass pass, const Layer& layer, const Target& target) {
  const double time = step_microseconds(plan, pass, layer, target.device);
  return target.both_ways && !overlaps_its_partner(plan, layer, target.device) ? 2 * time : time;
}

// Returns the plans that crowd a direction into half of the card, to leave room for the other.
std::vector<Plan> crowded_plans(Pass pass, const Layer& layer, const Target& target) {
  Target half = target;
  half.device.multiprocessors /= 2;
  std::vector<Plan> plans;
  for (const Plan& plan : plans_on(Path::kGrid, pass, layer, half)) {
    const bool is_crowded = plan.tiles * plan.rounds > 1;
    if (is_crowded && fit_side_by_side(plan, layer, target.device)) plans.push_back(plan);
  }
  for (const Plan& plan : plans_on(Path::kTiled, pass, layer, half)) {
    // With more rows, the directions would share L2's bandwidth, which is then the limit.
    if (plan.tiles == 1 && fit_side_by_side(plan, layer, target.device)) plans.push_back(plan);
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
  if (plan.path == Path::kRow) return row_terms(plan, layer, device);
  if (plan.path == Path::kBlock) return block_terms(plan, layer, device);
  if (plan.path == Path::kTiled) return tiled_terms(plan, layer);
  Terms terms = plan.path == Path::kGrid
                    ? grid_terms(plan, pass, layer)
                    : (plan.path == Path::kBulk ? bulk_terms : cluster_terms)(plan, layer);
  const int rounds = plan.path == Path::kCluster
                         ? ceil_div(plan.replicas, device.resident_clusters[plan.blocks])
                         : plan.rounds;
  for (double& term : terms) term *= rounds;
  return terms;
}

double step_microseconds(const Plan& plan, Pass pass, const Layer& layer, const Device& device) {
  const Terms terms = terms_of(plan, pass, layer, device);
  const Terms& rates = rates_of(device.tier, plan, pass);
  const double time = std::inner_product(terms.begin(), terms.end(), rates.begin(), 0.0);
  return plan.path == Path::kStepwise ? std::max(time, kLaunches * terms[0]) : time;
}

int launches_at_once(const Plan& plan, const Device& device) {
  const bool is_cluster = plan.path == Path::kCluster;
  return (is_cluster ? device.resident_clusters[plan.blocks]
                     : device.multiprocessors / plan.blocks) /
         plan.replicas;
}

std::vector<Plan> ranked_plans_on(Path path, Pass pass, const Layer& layer, const Target& target) {
  std::vector<Plan> plans = plans_on(path, pass, layer, target);
  return plans.size() > 1 ? ranked(plans, pass, layer, target) : plans;
}

std::vector<Plan> candidate_plans(Pass pass, const Layer& layer, const Target& target) {
  const Device& device = target.device;
  std::vector<Plan> plans = plans_on(Path::kStepwise, pass, layer, target);
  for (const Path path :
       {Path::kRow, Path::kBlock, Path::kCluster, Path::kGrid, Path::kBulk, Path::kTiled}) {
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
