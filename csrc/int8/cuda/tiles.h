// The tiles of the dense kernels, and how they cover a layer, in plain host code.
#pragma once

#include <array>

#include "int8/cuda/generation.h"
#include "int8/cuda/layout.h"

namespace highway_ext::int8::cuda {

inline constexpr int kFragmentRows = 16;

// What a tile's kernel does, as bits.
enum Trait : uint8_t {
  kGeneral = 1,             // it also takes layers that are not packed
  kLooksAhead = 2,          // see gathered.cu
  kCachesInput = 4,         // in L1, where the windows of a narrow layer overlap
  kLoadsResidualFirst = 8,  // it has registers to hold the residual during the products
};

// A block's share of the output. Each of its warps has `fragments` of 16 pixels by one panel.
// Hopper's kernel takes only its columns from here, and plan.h has the rest.
struct Tile {
  Generation generation;
  int fragments;
  int down, across;  // warps, along the pixels and along the channels
  int splits;        // warps, along the sum; 0 in the gathered kernel
  int depth;         // the bytes of each window that a warp takes at a time
  int slots;         // stages in shared memory
  int blocks;        // that a multiprocessor has registers for
  int traits;

  constexpr bool has(Trait trait) const { return (traits & trait) != 0; }
  constexpr int pixels() const { return down * fragments * kFragmentRows; }
  constexpr int columns() const { return across * kPanel; }
  constexpr int threads() const { return down * across * std::max(splits, 1) * kWarpSize; }
  constexpr int stage_bytes() const { return (pixels() + columns()) * depth; }
};

// Each has a line in rates.cpp. There are several sizes so that some size fills a card evenly.
inline constexpr std::array kTiles{
    Tile{Generation::kPascal, 2, 4, 1, 0, 64, 2, 3, kGeneral},
    Tile{Generation::kTuring, 2, 4, 1, 0, 64, 2, 3, kGeneral},
    Tile{Generation::kTuring, 1, 4, 1, 0, 64, 2, 4, kGeneral},
    Tile{Generation::kTuring, 4, 2, 2, 0, 64, 2, 2, 0},
    Tile{Generation::kTuring, 1, 1, 1, 2, 64, 0, 8, kGeneral},
    Tile{Generation::kTuring, 1, 1, 1, 8, 64, 0, 2, kGeneral},
    Tile{Generation::kAmpere, 2, 4, 1, 0, 64, 3, 3, kGeneral | kCachesInput},
    Tile{Generation::kAmpere, 2, 4, 1, 0, 128, 3, 3, kLooksAhead},
    Tile{Generation::kAmpere, 4, 2, 2, 0, 64, 4, 2, kLooksAhead},
    Tile{Generation::kAmpere, 3, 2, 2, 0, 64, 4, 2, kLooksAhead | kLoadsResidualFirst},
    Tile{Generation::kAmpere, 3, 2, 2, 0, 128, 3, 2, kLooksAhead | kLoadsResidualFirst},
    Tile{Generation::kAmpere, 4, 4, 1, 0, 64, 3, 2, kLooksAhead | kCachesInput},
    Tile{Generation::kAmpere, 2, 2, 2, 0, 128, 3, 3, kLooksAhead},
    Tile{Generation::kAmpere, 1, 4, 1, 0, 128, 3, 4, kGeneral},
    Tile{Generation::kAmpere, 1, 1, 1, 1, 64, 0, 16, kGeneral},
    Tile{Generation::kAmpere, 1, 1, 1, 4, 64, 0, 4, kGeneral},
    Tile{Generation::kAmpere, 1, 1, 1, 8, 64, 0, 2, kGeneral},
    Tile{Generation::kAmpere, 1, 1, 1, 8, 128, 0, 1, 0},
    Tile{Generation::kAmpere, 2, 1, 1, 4, 64, 0, 2, 0},
    Tile{Generation::kHopper, 1, 4, 1, 0, 0, 0, 1, kGeneral},
    Tile{Generation::kHopper, 1, 4, 2, 0, 0, 0, 1, kGeneral},
    Tile{Generation::kHopper, 1, 4, 4, 0, 0, 0, 1, kGeneral},
};

// How a tile of the gathered or the split kernel covers a layer, on a card.
struct Tiling {
  int merged_tiles;  // across one merged group
  int across;        // all of them
  int64_t tiles;
  int stages;  // of each tile
  int shared_bytes;
  int resident;  // blocks on a multiprocessor, or 0 if the card cannot run the tile

  Tiling(const Tile& tile, const ConvolveArgs& args, const Layout& layout, const Device& device);
};

}  // namespace highway_ext::int8::cuda
