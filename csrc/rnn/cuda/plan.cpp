#include "rnn/cuda/plan.h"

#include <algorithm>
#include <climits>
#include <optional>

namespace highway_ext::rnn::cuda {
namespace {

// No card holds a larger layer on chip. Refusing early keeps the byte counts below within an int.
constexpr int kMaxPersistentHidden = 4096;
// The last round's rows, which may run past the batch, must still be counted in an int.
constexpr int kMaxPersistentBatch = 1 << 30;
// The row path has a few bias terms for each row, which are slow to add up beyond this.
constexpr int kMaxRowBatch = 4096;
constexpr int kMaxGridHeight = 65535;
constexpr int kGridVariants = 2;
static_assert(kCountedCut == kGridMostGroups * kGridVariants);

int spilled_bytes(const Plan& plan, int resident) {
  const int spilled_slices =
      std::max(plan.slices - resident_slices(resident, plan.height, plan.is_split), 0);
  return plan.mma_warps * plan.height * spilled_slices * kFragmentBytes;
}

// Returns a warp's share of the slices, if `parts` warps divide them.
int slices_each(const Plan& plan, int slices, int parts) {
  return round_up(ceil_div(slices, parts), plan.is_split ? 2 : 1);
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

std::optional<Plan> plan_row(const Layer& layer) {
  Plan plan{};
  plan.path = Path::kRow;
  plan.blocks = plan.tiles = plan.rounds = 1;
  plan.replicas = layer.batch;
  plan.groups = ceil_div(layer.hidden, kGroupUnits);
  plan.height = layer.cell.gates;
  plan.slices = ceil_div(layer.hidden, kRowRunUnits);
  const bool fits = fits_row_path(plan.height, plan.slices) && layer.dtype != Dtype::kFloat64 &&
                    layer.batch <= kMaxRowBatch;
  return fits ? std::optional(plan) : std::nullopt;
}

// A thread has one row in the first cut, which is the quicker while the blocks are few, and two in
// the second. Its operand has two buffers.
std::vector<Plan> plan_block(Plan plan, Pass pass, const Layer& layer, const Device& device) {
  plan.groups = plan.mma_warps = ceil_div(layer.hidden, kGroupUnits);
  if (plan.groups > kBlockMostGroups) return {};
  const int gates = layer.cell.gates, slices = plan.groups * slices_per_group(size_of(layer.dtype));
  plan.blocks = plan.tiles = plan.rounds = 1;
  plan.height = pass == Pass::kForward ? gates : 1;
  plan.slices = pass == Pass::kForward ? slices : round_up(gates * slices, kFlatAccumulators);
  plan.operand_bytes = plan.slices * kOperandSliceBytes;
  plan.tile_bytes = 2 * plan.operand_bytes;
  plan.spilled_bytes = spilled_bytes(plan, kBlockResidentFragments);
  if (plan.shared_bytes() > device.shared_bytes) return {};
  std::vector<Plan> plans;
  for (const int rows : {kTileRows / 2, kTileRows}) {
    plan.cut = static_cast<int>(plans.size());
    plan.rows = rows;
    plan.replicas = ceil_div(layer.batch, rows);
    plans.push_back(plan);
  }
  return plans;
}

// In the forward pass the second cut has twice the MMA warps, and so twice the partials.
std::optional<Plan> plan_cluster(Plan plan, int cut, Pass pass, const Layer& layer,
                                 const Device& device) {
  // st.async is not allowed in a cluster of one, so a tiny layer gets a block with no units.
  plan.blocks = std::max(ceil_div(layer.hidden, kClusterBlockGroups * kGroupUnits), 2);
  if (device.tier != Tier::kHopper || plan.blocks > kMaxClusterBlocks) return std::nullopt;

  const int gates = layer.cell.gates;
  const int groups = plan.blocks * kClusterBlockGroups;
  const int group_slices = slices_per_group(size_of(layer.dtype));
  if (pass == Pass::kForward) {
    const int slices = groups * group_slices;
    plan.height = gates;
    plan.cut = cut;
    plan.partials = 2 << cut;
    plan.mma_warps = plan.partials * kClusterBlockGroups;
    plan.slices = slices_each(plan, slices, plan.partials);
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
  plan.spilled_bytes = spilled_bytes(plan, kClusterResidentFragments);
  if (!share_rows(plan, layer.batch, device.resident_clusters[plan.blocks], INT_MAX, device)) {
    return std::nullopt;
  }
  // Clusters need not be resident together, so the hardware can run the rounds.
  plan.replicas = ceil_div(layer.batch, plan.tiles * kTileRows);
  plan.rounds = 1;
  if (plan.replicas > kMaxGridHeight) return std::nullopt;
  return plan;
}

// Returns the slots for operands of `plan.exchanged_slices`, each on cache lines of its own.
ExchangePlan stamped_operands(const Plan& plan, int count, const Layer& layer) {
  const int slice_bytes = kOperandSliceBytes + (size_of(layer.dtype) == 2 ? kDisplacedBytes : 0);
  return {count, round_up(plan.exchanged_slices * slice_bytes, kCounterBytes), 0};
}

// The second variant has half the MMA warps, and so half the partials.
void cut_grid_forward(Plan& plan, int variant, const Layer& layer) {
  const int gates = layer.cell.gates;
  const int slices = ceil_div(layer.hidden, kGroupUnits) * slices_per_group(size_of(layer.dtype));
  const int parts = kMmaWarps / plan.groups >> variant;
  plan.height = gates;
  plan.slices = slices_each(plan, slices, parts);
  plan.partials = ceil_div(slices, plan.slices);
  plan.mma_warps = plan.groups * plan.partials;
  plan.partial_bytes = plan.mma_warps * gates * kPartialBytes;
  plan.exchanged_slices = plan.blocks * plan.groups * slices_per_group(size_of(layer.dtype));
  plan.operand_exchange = stamped_operands(plan, 1, layer);
}

// The second variant has a larger pool, and so fewer partials.
void cut_grid_backward(Plan& plan, int variant, const Layer& layer) {
  const int group_slices = layer.cell.gates * slices_per_group(size_of(layer.dtype));
  plan.pool = ceil_div(plan.blocks, kGridMostSplits) + variant;
  plan.blocks = round_up(plan.blocks, plan.pool);
  plan.height = std::max(ceil_div(plan.column_groups(), kMmaWarps), 2);
  plan.mma_warps = ceil_div(plan.column_groups(), plan.height);
  plan.operand_bytes = plan.pool * plan.groups * group_slices * kOperandSliceBytes;
  plan.partials = plan.blocks / plan.pool;
  const int partial_bytes = plan.blocks * plan.groups * plan.partials * kPartialBytes;
  plan.slices = plan.pool * plan.groups * group_slices;
  plan.partial_exchange = {1, partial_bytes, 0};
  if (plan.pool == 1) return;
  plan.exchanged_slices = plan.slices;
  plan.operand_exchange = stamped_operands(plan, plan.partials, layer);
}

std::optional<Plan> plan_grid_with(Plan plan, int groups, int variant, Pass pass,
                                   const Layer& layer, const Device& device) {
  plan.groups = groups;
  plan.blocks = ceil_div(layer.hidden, groups * kGroupUnits);
  plan.cut = (groups - 1) * kGridVariants + variant;
  (pass == Pass::kForward ? cut_grid_forward : cut_grid_backward)(plan, variant, layer);
  plan.tile_bytes = kBarrierBytes + plan.operand_bytes + plan.partial_bytes;
  plan.spilled_bytes =
      spilled_bytes(plan, pass == Pass::kForward ? forward_resident_fragments(false, false)
                                                 : kGridResidentFragments);
  const int replicas = device.multiprocessors / plan.blocks;
  if (!share_rows(plan, layer.batch, replicas, kCellWarps / groups, device)) return std::nullopt;
  if (pass == Pass::kForward && 2 * plan.tiles * groups <= kCellWarps) plan.group_warps = 2;
  return plan;
}

std::optional<Plan> plan_counted(Plan plan, const Layer& layer, const Device& device) {
  plan.groups = 1;
  plan.cut = kCountedCut;
  plan.blocks = ceil_div(layer.hidden, kGroupUnits);
  cut_grid_forward(plan, 0, layer);
  plan.operand_bytes = plan.mma_warps * plan.slices * kOperandSliceBytes;
  plan.operand_exchange = {1, plan.operand_bytes, plan.blocks};
  plan.tile_bytes = kBarrierBytes + plan.operand_bytes + plan.partial_bytes;
  const auto fits = [&](bool moves_registers) {
    plan.moves_registers = moves_registers;
    plan.spilled_bytes = spilled_bytes(plan, forward_resident_fragments(true, moves_registers));
    return share_rows(plan, layer.batch, device.multiprocessors / plan.blocks, kCellWarps, device);
  };
  // A cell warp with fewer registers is much slower, so moving registers is a last resort.
  const bool may_move = device.tier == Tier::kHopper;
  return fits(false) || (may_move && fits(true)) ? std::optional(plan) : std::nullopt;
}

std::vector<Plan> listed(const std::optional<Plan>& plan) {
  return plan ? std::vector{*plan} : std::vector<Plan>{};
}

std::vector<Plan> plan_grid(const Plan& blank, Pass pass, const Layer& layer,
                            const Device& device) {
  std::vector<Plan> plans;
  for (int groups = 1; device.cooperative && groups <= kGridMostGroups; ++groups) {
    for (int variant = 0; variant < kGridVariants; ++variant) {
      const std::optional<Plan> plan = plan_grid_with(blank, groups, variant, pass, layer, device);
      if (plan) plans.push_back(*plan);
    }
  }
  if (pass == Pass::kForward && device.cooperative && device.tier != Tier::kBasic) {
    if (const std::optional<Plan> plan = plan_counted(blank, layer, device)) plans.push_back(*plan);
  }
  return plans;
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

bool may_use_tensor_cores(Dtype dtype, const Target& target) {
  if (target.device.tier == Tier::kBasic) return target.has_mma && dtype == Dtype::kFloat16;
  return dtype != Dtype::kFloat64;
}

}  // namespace

Plan stepwise_plan() {
  Plan plan{};
  plan.path = Path::kStepwise;
  return plan;
}

std::vector<Plan> plans_on(Path path, Pass pass, const Layer& layer, const Target& target) {
  const Device& device = target.device;
  const bool tensor_cores = may_use_tensor_cores(layer.dtype, target);
  Plan blank{};
  blank.path = path == Path::kDirect && pass == Pass::kBackward ? Path::kStepwise : path;
  blank.group_warps = 1;
  blank.as_turing = device.tier == Tier::kBasic;
  blank.is_split = tensor_cores && layer.dtype == Dtype::kFloat32 && !target.tf32;
  if (blank.path == Path::kStepwise) return {blank};
  if (layer.proj_size > 0 && path != Path::kTiled) return {};
  if (path == Path::kRow) return listed(plan_row(layer));
  if (path == Path::kDirect) {
    return listed(
        plan_direct(layer, tensor_cores && !blank.is_split && device.tier != Tier::kBasic));
  }
  if (!tensor_cores || (blank.is_split && path > Path::kGrid)) return {};
  if (path == Path::kTiled) return tiled_plans(pass, layer, device);
  if (layer.hidden > kMaxPersistentHidden || layer.batch > kMaxPersistentBatch) return {};
  if (path == Path::kBlock) return plan_block(blank, pass, layer, device);
  if (path == Path::kGrid) return plan_grid(blank, pass, layer, device);
  if (path == Path::kBulk) return listed(plan_bulk(pass, layer, device));
  std::vector<Plan> plans;
  for (int cut = 0; cut < (pass == Pass::kForward ? 2 : 1); ++cut) {
    if (const auto plan = plan_cluster(blank, cut, pass, layer, device)) plans.push_back(*plan);
  }
  return plans;
}

}  // namespace highway_ext::rnn::cuda
