#include "conv/cuda/plan.h"

#include <algorithm>
#include <cmath>

namespace highway_ext::conv::cuda {
namespace {

// With fewer output channels in a group, a tile would be mostly padding.
constexpr int kFewestChannels = 8;

// Estimates the time of the busiest multiprocessor, in arbitrary units.
double cost_of(Kernel kernel, const ConvolveArgs& args, int multiprocessors) {
  const Tile tile = tile_of(kernel);
  const Images& output = args.output;
  const int64_t blocks =
      int64_t{ceil_div(output.batch * output.height * output.width, tile.pixels)} *
      ceil_div(output.channels / args.groups, tile.channels) * args.groups;
  // A step costs its products plus its loads, which grow with the tile's sides.
  const double step = tile.pixels * tile.channels + 12.0 * tile.pixels + 6.0 * tile.channels;
  // A block that is alone on its multiprocessor cannot hide its latencies.
  return std::max(static_cast<double>(ceil_div(blocks, multiprocessors)), 1.5) * step;
}

}  // namespace

bool can_run(Kernel kernel, const ConvolveArgs& args) {
  if (kernel == Kernel::kDirect) return true;
  const Images& weight = args.weight;
  const int64_t farthest =
      args.input.index(0, weight.channels - 1, (weight.height - 1) * args.dilation.y,
                       (weight.width - 1) * args.dilation.x);
  return weight.height + weight.width <= kMaxRowsAndColumns &&
         farthest <= UINT32_MAX / size_of(args.dtype) &&
         (args.dtype != Dtype::kFloat64 || kernel == Kernel::k64x64);
}

Kernel fastest_kernel(const ConvolveArgs& args, int multiprocessors) {
  Kernel best = Kernel::kDirect;
  if (args.output.channels / args.groups < kFewestChannels) return best;
  double least = INFINITY;
  for (const Kernel kernel : {Kernel::k64x64, Kernel::k128x64, Kernel::k64x128}) {
    if (!can_run(kernel, args)) continue;
    const double cost = cost_of(kernel, args, multiprocessors);
    if (cost < least) best = kernel, least = cost;
  }
  return best;
}

}  // namespace highway_ext::conv::cuda
