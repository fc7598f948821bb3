#include "int8/cuda/tiles.h"

namespace highway_ext::int8::cuda {

Tiling::Tiling(const Tile& tile, const ConvolveArgs& args, const Layout& layout,
               const Device& device)
    : merged_tiles(ceil_div(layout.rows, tile.columns())),
      across(layout.merged_groups * merged_tiles),
      tiles(int64_t{across} *
            ceil_div(args.output.batch * args.output.height * args.output.width, tile.pixels())),
      stages(static_cast<int>(
          ceil_div(layout.steps * layout.chunk, tile.depth * std::max(tile.splits, 1)))) {
  // From Ampere on, the driver takes this much of a multiprocessor's memory for each block.
  const int reserved = tile.generation == Generation::kAmpere ? 1 << 10 : 0;
  shared_bytes = tile.splits > 0 ? tile.splits * tile.pixels() * kPanel * int{sizeof(int32_t)}
                                 : tile.slots * tile.stage_bytes();
  resident = std::min(tile.blocks, (device.shared_bytes + reserved) / (shared_bytes + reserved));
}

}  // namespace highway_ext::int8::cuda
