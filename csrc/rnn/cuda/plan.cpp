#include "rnn/cuda/plan.h"

#include <algorithm>
#include <climits>

namespace highway_ext::rnn::cuda {
namespace {

// No card holds a larger layer on chip. Refusing early keeps the byte counts below within an int.
constexpr int kMaxPersistentHidden = 4096;
// The last round's rows, which may run past the batch, must still be counted in an int.
constexpr int kMaxPersistentBatch = 1 << 30;
constexpr int kMaxGridHeight = 65535;

int spilled_bytes(const Plan& plan) {
  const int resident = resident_fragments(plan.moves_registers);
  const int spilled_slices = std::max(plan.slices - resident / plan.height, 0);
  return plan.mma_warps * plan.height * spilled_slices * kFragmentBytes;
}

// Spreads the rows evenly over as few rounds as possible, and as many replicas as can run at once.
bool share_rows(Plan& plan, int batch, int resident_replicas, int max_tiles, const Device& device) {
  max_tiles = std::min(max_tiles, (device.shared_bytes - plan.spilled_bytes) / plan.tile_bytes);
  if (resident_replicas < 1 || max_tiles < 1) return false;
  const int tiles = ceil_div(batch, plan.tile_rows());
  plan.rounds = ceil_div(tiles, resident_replicas * max_tiles);
  plan.tiles = ceil_div(tiles, resident_replicas * plan.rounds);
  plan.replicas = ceil_div(tiles, plan.tiles * plan.rounds);
  return true;
}

std::optional<Plan> plan_cluster(Pass pass, const Layer& layer, const Device& device) {
  Plan plan{};
  plan.path = Path::kCluster;
  plan.moves_registers = true;
  // st.async is not allowed in a cluster of one, so a tiny layer gets a block with no units.
  plan.blocks = std::max(ceil_div(layer.hidden, kClusterBlockGroups * kGroupUnits), 2);
  if (device.tier != Tier::kHopper || plan.blocks > kMaxClusterBlocks) return std::nullopt;

  const int gates = layer.cell.gates;
  const int groups = plan.blocks * kClusterBlockGroups;
  const int group_slices = slices_per_group(size_of(layer.dtype));
  if (pass == Pass::kForward) {
    // Partials cost shared-memory traffic, so use one warp per scheduler if the weights then fit.
    const int slices = groups * group_slices;
    plan.height = gates;
    plan.partials = slices <= 2 * (resident_fragments(true) / gates) ? 2 : 4;
    plan.mma_warps = plan.partials * kClusterBlockGroups;
    plan.slices = ceil_div(slices, plan.partials);
    plan.operand_bytes = plan.partials * plan.slices * kOperandSliceBytes;
    plan.partial_bytes = plan.mma_warps * gates * kPartialBytes;
    plan.tile_bytes = 2 * plan.operand_bytes + plan.partial_bytes;
  } else {
    plan.height = std::max(ceil_div(groups, kMmaWarps), 2);
    plan.partials = round_up(plan.blocks, kBackwardPartialsAtOnce);
    plan.mma_warps = ceil_div(groups, plan.height);
    plan.slices = kClusterBlockGroups * gates * group_slices;
    plan.operand_bytes = plan.slices * kOperandSliceBytes;
    plan.partial_bytes = plan.partials * kClusterBlockGroups * kPartialBytes;
    plan.tile_bytes = plan.operand_bytes + 2 * plan.partial_bytes;
  }
  plan.tile_bytes += kBarrierBytes + kCellWarps * kWarpSize * kStateBytes;
  plan.spilled_bytes = spilled_bytes(plan);
  if (!share_rows(plan, layer.batch, device.resident_clusters[plan.blocks], INT_MAX, device)) {
    return std::nullopt;
  }
  // Clusters need not be resident together, so the hardware can run the rounds.
  plan.replicas = ceil_div(layer.batch, plan.tiles * kTileRows);
  plan.rounds = 1;
  if (plan.replicas > kMaxGridHeight) return std::nullopt;
  return plan;
}

std::optional<Plan> plan_grid(Pass pass, const Layer& layer, const Device& device) {
  if (device.tier == Tier::kBasic || !device.cooperative) return std::nullopt;
  Plan plan{};
  plan.path = Path::kGrid;
  const int gates = layer.cell.gates;
  const int groups = ceil_div(layer.hidden, kGroupUnits);
  const int group_slices = slices_per_group(size_of(layer.dtype));
  if (pass == Pass::kForward) {
    const int slices = groups * group_slices;
    plan.blocks = groups;
    plan.height = gates;
    plan.slices = ceil_div(slices, kMmaWarps);
    plan.mma_warps = ceil_div(slices, plan.slices);
    plan.partials = round_up(plan.mma_warps, kForwardPartialsAtOnce);
    plan.operand_bytes = plan.mma_warps * plan.slices * kOperandSliceBytes;
    plan.partial_bytes = plan.partials * gates * kPartialBytes;
    plan.operand_exchange = {1, slices * kOperandSliceBytes, plan.blocks};
  } else {
    const int split_blocks = ceil_div(groups, kMmaWarps * kGridBackwardHeight);
    const int splits = ceil_div(groups, split_blocks);
    plan.blocks = splits * split_blocks;
    plan.height = kGridBackwardHeight;
    plan.slices = split_blocks * gates * group_slices;
    plan.mma_warps = ceil_div(splits, plan.height);
    plan.partials = round_up(splits, kBackwardPartialsAtOnce);
    plan.operand_bytes = plan.slices * kOperandSliceBytes;
    plan.partial_bytes = plan.partials * kPartialBytes;
    plan.operand_exchange = {splits, plan.operand_bytes, split_blocks};
    plan.partial_exchange = {plan.blocks, splits * kPartialBytes, splits};
  }
  plan.tile_bytes = kBarrierBytes + plan.operand_bytes + plan.partial_bytes;
  const auto fits = [&](bool moves_registers) {
    plan.moves_registers = moves_registers;
    plan.spilled_bytes = spilled_bytes(plan);
    return share_rows(plan, layer.batch, device.multiprocessors / plan.blocks, kCellWarps, device);
  };
  // A cell warp with fewer registers is much slower, so moving registers is a last resort.
  const bool may_move = pass == Pass::kForward && device.tier == Tier::kHopper;
  return fits(false) || (may_move && fits(true)) ? std::optional(plan) : std::nullopt;
}

// On the bulk path all weights count as spilled, and the ring buffer takes the operand's place.
std::optional<Plan> plan_bulk_with(int groups, Pass pass, const Layer& layer,
                                   const Device& device) {
  Plan plan{};
  plan.path = Path::kBulk;
  plan.groups = groups;
  const int splits = pass == Pass::kForward ? 1 : kBulkSplits;
  const int split_groups = round_up(ceil_div(layer.hidden, splits * kGroupUnits), groups);
  const int gates = layer.cell.gates;
  const int slices = split_groups * slices_per_group(size_of(layer.dtype));
  plan.blocks = splits * split_groups / groups;
  plan.height = pass == Pass::kForward ? gates : splits;
  plan.slices = round_up(pass == Pass::kForward ? slices : gates * slices, kStageSlices);
  if (pass == Pass::kBackward) {
    plan.partial_exchange = {splits * split_groups,
                             (splits - 1) * kBulkTileRows / kTileRows * kPartialBytes, 0};
  }
  plan.spilled_bytes = groups * plan.height * plan.slices * kFragmentBytes;
  plan.tile_bytes = kBarrierBytes + kFewestStages * kStageBytes;
  plan.operand_exchange = {splits, plan.slices * kBulkSliceBytes, split_groups * kWarpgroupWarps};
  if (!share_rows(plan, layer.batch, device.multiprocessors / plan.blocks, kConsumers / groups,
                  device)) {
    return std::nullopt;
  }
  const int room = (device.shared_bytes - plan.spilled_bytes) / plan.tiles - kBarrierBytes;
  plan.stages = std::min(room / kStageBytes, kMostStages);
  plan.tile_bytes = kBarrierBytes + plan.stages * kStageBytes;
  return plan;
}

// A block reads each of its tiles' operands from L2, so two warpgroups share one tile if they can.
// But a warpgroup that is alone on its multiprocessor is faster still.
std::optional<Plan> plan_bulk(Pass pass, const Layer& layer, const Device& device) {
  if (device.tier != Tier::kHopper || !device.cooperative) {
    return std::nullopt;
  }
  const std::optional<Plan> single = plan_bulk_with(1, pass, layer, device);
  if (!single || (single->tiles == 1 && single->rounds == 1)) return single;
  const std::optional<Plan> shared = plan_bulk_with(kConsumers, pass, layer, device);
  return shared && shared->rounds <= single->rounds ? shared : single;
}

std::optional<Plan> plan_direct(const Layer& layer, bool tensor_cores) {
  Plan plan{};
  plan.path = Path::kDirect;
  plan.mma_warps = tensor_cores && layer.batch > kDirectFmaRows ? kMmaWarps : 0;
  plan.blocks = round_up(layer.hidden, kAlignment) / kDirectUnits;
  plan.replicas = ceil_div(layer.batch, plan.mma_warps > 0 ? kDirectMmaRows : kDirectFmaRows);
  return plan.replicas <= kMaxGridHeight ? std::optional(plan) : std::nullopt;
}

}  // namespace

Plan stepwise_plan() {
  Plan plan{};
  plan.path = Path::kStepwise;
  return plan;
}

std::optional<Plan> plan_path(Path path, Pass pass, const Layer& layer, const Device& device,
                              bool tf32) {
  if (path == Path::kStepwise || (path == Path::kDirect && pass == Pass::kBackward)) {
    return stepwise_plan();
  }
  const bool tensor_cores = size_of(layer.dtype) == 2 || (layer.dtype == Dtype::kFloat32 && tf32);
  if (path == Path::kDirect) return plan_direct(layer, tensor_cores && device.tier != Tier::kBasic);
  if (!tensor_cores || layer.hidden > kMaxPersistentHidden || layer.batch > kMaxPersistentBatch) {
    return std::nullopt;
  }
  if (path == Path::kBulk) return plan_bulk(pass, layer, device);
  return path == Path::kCluster ? plan_cluster(pass, layer, device)
                                : plan_grid(pass, layer, device);
}

}  // namespace highway_ext::rnn::cuda
