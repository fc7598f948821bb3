// The ways to cut a layer's products into tiles and splits, on the tiled path.
#include <algorithm>

#include "rnn/cuda/plan.h"
#include "rnn/cuda/projection.h"

namespace highway_ext::rnn::cuda {
namespace {

// Within these, the rounds and their items are counted in an int, and the exchange's vectors in 32
// bits.
constexpr int kMostUnits = 1 << 14, kMostSteps = 1 << 29;
constexpr int64_t kMostStates = int64_t{1} << 29;
// L2 keeps this many bytes of weights from one tile of rows to the next.
constexpr int64_t kCachedBytes = 12 << 20;

// A taller band reads the weights less often. But its tiles must be far enough from those of the
// step before, which they wait for, to keep both roles of every block busy.
int band_of(const TiledProduct& product, int row_tiles, const Device& device) {
  const int64_t bytes =
      int64_t{product.column_tiles} * product.columns * product.panels * kPanelBytes;
  if (bytes <= kCachedBytes) return 1;
  constexpr int kTallest = 8;
  const int apart = std::max(2 * device.multiprocessors / product.row_items(), 1);
  return std::clamp(row_tiles - apart, 1, std::clamp(row_tiles / 2, 1, kTallest));
}

// Lists the products that give `cell` its sums, from an operand of `length` elements.
std::vector<TiledProduct> products_for(Pass pass, const Layer& cell, int length, int row_tiles,
                                       const Device& device) {
  const int gates = pass == Pass::kForward ? cell.cell.gates : 1;
  const int panels = ceil_div(length * size_of(cell.dtype), kPanelBytes);
  std::vector<TiledProduct> products;
  for (const int units : {kNarrowUnits, kWideUnits}) {
    const int column_tiles = ceil_div(cell.padded, units), tiles = column_tiles * row_tiles;
    // Narrow tiles read the operand more often, but where they just fill the card need no splits.
    const bool is_narrow = units == kNarrowUnits;
    const int narrow_tiles = ceil_div(cell.padded, kNarrowUnits) * row_tiles;
    const bool are_few = narrow_tiles <= 2 * device.multiprocessors;
    if (gates > 1   ? !is_narrow
        : is_narrow ? !are_few
                    : are_few && narrow_tiles > device.multiprocessors)
      continue;
    int previous = 0;
    for (const int waves : {0, 1, 2}) {
      const int most = std::min({kTiledMostSplits, ceil_div(panels, 2), device.multiprocessors});
      const int wanted = std::clamp(waves * device.multiprocessors / tiles, 1, most);
      if (gates > 1 && wanted > 1 && 3 * tiles > device.multiprocessors) break;  // Too many sums.
      const int splits = ceil_div(panels, ceil_div(panels, wanted));
      if (splits == previous) continue;
      previous = splits;
      TiledProduct product{units,  gates * units, column_tiles,
                           panels, splits,        ceil_div(panels, splits)};
      product.band = band_of(product, row_tiles, device);
      products.push_back(product);
    }
  }
  return products;
}

// A stage holds a few panels of the operand, and then those of the weights. Handing a stage over
// takes as long as multiplying a small panel. A wgmma reads 64 rows even if there are fewer.
bool fit_ring(Plan& plan, const Device& device) {
  constexpr int kStageBytesWanted = 40 << 10, kMostPanels = 4;
  int items = plan.stage_bytes = plan.partial_bytes = 0;
  for (TiledProduct& product : plan.products) {
    if (product.units == 0) break;
    const int rows = plan.rows + product.columns;
    const int panels = product.stage_panels =
        std::clamp(kStageBytesWanted / kPanelBytes / rows, 1, kMostPanels);
    const int read = (panels - 1) * plan.rows + round_up(plan.rows, kBulkTileRows);
    plan.stage_bytes = std::max(plan.stage_bytes, std::max(panels * rows, read) * kPanelBytes);
    product.split_rows = ceil_div(plan.rows, product.splits);
    plan.partial_bytes =
        std::max(plan.partial_bytes, product.splits * product.split_rows * product.columns * 4);
    items += plan.tiles * product.row_items();
  }
  plan.blocks = std::min(device.multiprocessors, items);
  const int room = device.shared_bytes - plan.partial_bytes - kTiledBarrierBytes;
  plan.stages = std::min(room / plan.stage_bytes, kTiledMostStages);
  return plan.stages >= kFewestStages;
}

}  // namespace

std::vector<Plan> tiled_plans(Pass pass, const Layer& layer, const Device& device) {
  const int widest = std::max(layer.hidden, layer.proj_size);
  if (device.tier != Tier::kHopper || !device.cooperative || widest > kMostUnits ||
      layer.steps > kMostSteps ||
      int64_t{round_up(widest, kWideUnits)} * layer.batch > kMostStates) {
    return {};
  }
  Layer own = layer;
  own.padded = round_up(layer.hidden, kAlignment);
  Plan plan{};
  plan.path = Path::kTiled;
  plan.replicas = plan.rounds = 1;
  plan.rows = round_up(ceil_div(own.batch, ceil_div(own.batch, kTiledRows)), kTileRows);
  plan.tiles = ceil_div(own.batch, plan.rows);

  const int written = (pass == Pass::kForward ? 1 : own.cell.gates) * own.padded;
  std::vector<TiledProduct> seconds{TiledProduct{}};
  int read = written;
  if (own.proj_size > 0) {
    const Layer projection = projection_of(own);
    seconds = products_for(pass, projection, written, plan.tiles, device);
    read = projection.padded;
  }
  std::vector<Plan> plans;
  for (const TiledProduct& first : products_for(pass, own, read, plan.tiles, device)) {
    for (const TiledProduct& second : seconds) {
      plan.products[0] = first, plan.products[1] = second;
      plan.cut = static_cast<int>(plans.size());
      if (fit_ring(plan, device)) plans.push_back(plan);
    }
  }
  return plans;
}

}  // namespace highway_ext::rnn::cuda
