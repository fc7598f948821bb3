#include "int8/cuda/candidates.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "int8/cuda/tiles.h"

namespace highway_ext::int8::cuda {
namespace {

// A layer with more of the split kernel's tiles for each multiprocessor is not a small one.
constexpr int kMostSplitTiles = 16;

// Counts a multiprocessor's cycles. Its products, loads and epilogues mostly overlap, except for
// the last round's epilogues.
Terms terms_of(const HopperPlan& plan, const Layout& layout, const Device& device, bool curved) {
  constexpr double kProductsPerCycle = 4096;
  constexpr double kBytesPerCycle = 64;
  constexpr double kCyclesPerTile = 100;
  const int warpgroups = consumers_for(plan.columns);
  const double m_tiles = plan.part_m_tiles;
  const double depth = static_cast<double>(layout.steps) * layout.chunk;
  const double weight_loads = plan.resident ? 1 : ceil_div(plan.part_m_tiles, warpgroups);
  // With 128 columns, the wide epilogue is short of registers.
  const double spills = !plan.packed && plan.columns == 128 ? 3 : 0;
  const double cycles_per_column = curved ? 12 : !plan.packed ? 4 : plan.residual_bytes > 0 ? 4 : 2;

  const double products = m_tiles * kTileM * plan.columns * depth / kProductsPerCycle;
  const double loads =
      depth * (weight_loads * plan.columns + m_tiles * plan.strip_pixels / plan.strip_taps) /
      kBytesPerCycle;
  const double epilogues = m_tiles * (kCyclesPerTile + (cycles_per_column + spills) * plan.columns);
  // Two consumers are too few to hide the general epilogue's latency.
  const double starved = !plan.packed && warpgroups < kMaxConsumers ? epilogues / 2 : 0;
  const double last_round =
      (curved ? 20.0 : 8.0) * std::min(plan.part_m_tiles, warpgroups) * plan.columns;
  const double overlapped =
      std::cbrt(std::pow(products, 3) + std::pow(loads, 3) + std::pow(epilogues, 3));
  const double rounds = ceil_div(plan.n_tiles * plan.parts, device.multiprocessors);
  return {1, rounds * overlapped, rounds * starved, rounds * last_round};
}

// Counts the tiles of the busiest multiprocessor, and the rounds in which its blocks take them.
Terms terms_of(const Tiling& tiling, const ConvolveArgs& args, const Device& device, bool packed) {
  const auto most = ceil_div(tiling.tiles, device.multiprocessors);
  const auto tiles = static_cast<double>(most);
  const auto rounds = static_cast<double>(ceil_div(most, tiling.resident));
  const double stages = tiling.stages,
               mean = static_cast<double>(tiling.tiles) / device.multiprocessors;
  const double adds = args.residual.data ? 1 : 0, is_general = packed ? 0 : 1;
  const double is_pointwise = args.filter.taps() == 1 ? 1 : 0;
  return {1,
          tiles,
          tiles * stages,
          rounds,
          rounds * stages,
          mean * adds,
          tiles * is_general,
          rounds * is_general,
          mean * stages * is_pointwise,
          mean * stages};
}

double microseconds_of(const Candidate& candidate) {
  const Terms& terms = candidate.terms;
  return std::inner_product(terms.begin(), terms.end(), rates_of(candidate.tile).begin(), 0.0);
}

}  // namespace

std::vector<Candidate> candidates_for(const ConvolveArgs& args, const Layout& layout,
                                      const Device& device, Generation generation) {
  const bool packed = is_packed(args, layout, kVectorBytes) && !layout.centres();
  std::vector<Candidate> candidates;
  for (int index = 0; index < static_cast<int>(kTiles.size()); ++index) {
    const Tile& tile = kTiles.at(index);
    if (tile.generation != generation || !(packed || tile.has(kGeneral))) continue;
    if (generation == Generation::kHopper) {
      if (const auto plan = plan_hopper(args, layout, device, tile.columns())) {
        candidates.push_back({index, terms_of(*plan, layout, device, args.filter.curved), plan});
      }
      continue;
    }
    const Tiling tiling(tile, args, layout, device);
    if (tiling.resident == 0 ||
        (tile.splits > 0 && tiling.tiles > int64_t{kMostSplitTiles} * device.multiprocessors)) {
      continue;
    }
    candidates.push_back({index, terms_of(tiling, args, device, packed), std::nullopt});
  }
  if (candidates.empty()) return candidates_for(args, layout, device, Generation::kAmpere);
  std::stable_sort(candidates.begin(), candidates.end(),
                   [](const Candidate& a, const Candidate& b) {
                     return microseconds_of(a) < microseconds_of(b);
                   });
  return candidates;
}

}  // namespace highway_ext::int8::cuda
