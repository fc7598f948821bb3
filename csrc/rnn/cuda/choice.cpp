// Picks the path by an estimate of each one's time for a step.
//
// The rates are in microseconds. They are a least-squares fit to an H200's times at 464 sizes, from
// hidden 64 to 2048 and batch 1 to 1024, over which the choice loses 0.3% to the best path.
#include <algorithm>

#include "rnn/cuda/plan.h"

namespace highway_ext::rnn::cuda {
namespace {

// The coefficients of a persistent path's time for one round. `row` is one row of h, in KB.
struct PersistentRates {
  double fixed, by_row, by_tile, by_row_and_tile;
};

// There is a line for each pass, with an entry for each of the cluster, grid and bulk paths.
constexpr PersistentRates kPersistent[2][3]{
    {{0.09, 0.70, 0.51, 0.14}, {1.82, 0.53, 0.07, 0.00}, {1.51, 0.46, 0.23, 0.86}},
    {{0.07, 0.64, 0.48, 0.32}, {2.61, 0.50, 0.20, 0.02}, {2.41, 1.00, 1.04, 1.02}}};

// The coefficients of the stepwise path's time. One gate's weights and the whole of h are in MB.
struct StepwiseRates {
  double fixed, by_weights, by_states, by_product;
};

constexpr StepwiseRates kStepwise[2]{{4.81, 0.69, 8.49, 5.92}, {5.55, 0.93, 11.46, 5.68}};
constexpr double kFittedMultiprocessors = 132;
// Outside a CUDA graph, the host needs this long for a step's two launches.
constexpr double kLaunches = 10;

double cost_of(const Plan& plan, Pass pass, const Layer& layer, const Device& device) {
  const double row = layer.hidden / 1024.0 * size_of(layer.dtype);
  if (plan.path == Path::kStepwise) {
    const StepwiseRates& rates = kStepwise[static_cast<int>(pass)];
    const double weights = row * layer.hidden / 1024, states = row * layer.batch / 1024;
    const double work = rates.by_weights * weights + rates.by_states * states +
                        rates.by_product * weights * layer.batch / 1024;
    return std::max(rates.fixed + work * kFittedMultiprocessors / device.multiprocessors,
                    kLaunches);
  }
  const PersistentRates& rates = kPersistent[static_cast<int>(pass)][static_cast<int>(plan.path)];
  const int rounds = plan.path == Path::kCluster
                         ? ceil_div(plan.replicas, device.resident_clusters[plan.blocks])
                         : plan.rounds;
  const int tiles = plan.path == Path::kBulk ? plan.tiles * plan.groups : plan.tiles;
  return rounds *
         (rates.fixed + rates.by_row * row + tiles * (rates.by_tile + rates.by_row_and_tile * row));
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

}  // namespace

Plan plan_fastest(Pass pass, const Layer& layer, const Device& device, bool tf32) {
  if (pass == Pass::kForward && layer.steps <= kFewSteps) {
    const std::optional<Plan> direct = plan_path(Path::kDirect, pass, layer, device, tf32);
    if (direct && pays_directly(*direct, layer, device)) return *direct;
  }
  Plan best = stepwise_plan();
  if (layer.steps == 1) return best;  // Packing the weights would take longer than using them.
  for (const Path path : {Path::kCluster, Path::kGrid, Path::kBulk}) {
    const std::optional<Plan> plan = plan_path(path, pass, layer, device, tf32);
    if (plan && cost_of(*plan, pass, layer, device) < cost_of(best, pass, layer, device)) {
      best = *plan;
    }
  }
  return best;
}

}  // namespace highway_ext::rnn::cuda
