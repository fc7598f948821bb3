// The rules that size a launch from the shape and the card, in plain host code.
#pragma once

#include <optional>

#include "common/cuda/device.h"
#include "int8/cuda/layout.h"

namespace highway_ext::int8::cuda {

// Returns whether a pixel's channels divide into contiguous, aligned runs of `run` channels.
bool lies_in_runs(const TypedImages& images, int run);

// Returns whether the packed epilogue applies: 8-bit tensors in runs, with evenly spaced pixels.
bool is_packed(const ConvolveArgs& args, const Layout& layout, int run);

// The Hopper kernel's terms:
//   position  an output pixel, or a spare place at the end of its row
//   M tile    kTileM consecutive positions
//   N tile    `columns` output channels: 64, 128 or 256
//   consumer  a warpgroup that multiplies one M tile by one N tile at a time
//   strip     one chunk of the input pixels that an M tile needs for `strip_taps` taps of one row
inline constexpr int kTileM = 64;
inline constexpr int kMaxColumns = 256;
inline constexpr int kMaxConsumers = 4;
inline constexpr int kMaxStripSlots = 8;
inline constexpr int kMaxWeightSlots = 64;
inline constexpr int kSwizzleBytes = 1024;  // the longest period of a swizzle
inline constexpr int kFixedBytes =
    4 * kSwizzleBytes;  // of shared memory, for barriers and Requants

// Returns how many consumers have enough registers for their sums.
constexpr int consumers_for(int columns) { return columns == kMaxColumns ? 2 : kMaxConsumers; }

struct HopperPlan {
  int columns;
  int n_tiles, parts;  // a block takes one N tile, and one part of the M tiles
  int pitch;           // positions in a row
  int m_tiles, part_m_tiles;
  int strips;  // of an M tile
  int strip_taps, strip_pixels, strip_bytes;
  int strip_slots;     // for each consumer
  int weight_slots;    // of one step each
  bool resident;       // whether every step has a slot, so that the weights are loaded once
  int residual_bytes;  // for each consumer
  int shared_bytes;
};

// Returns the fastest plan, or the one with this many columns. Returns nothing if the geometry is
// beyond the limits of TMA's im2col mode.
std::optional<HopperPlan> plan_hopper(const ConvolveArgs& args, const Layout& layout,
                                      const Device& device, std::optional<int> columns);

}  // namespace highway_ext::int8::cuda
