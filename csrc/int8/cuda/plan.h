// The rules that size a launch from the shape and the card, in plain host code.
#pragma once

#include <optional>

#include "common/cuda/device.h"
#include "int8/cuda/layout.h"

namespace highway_ext::int8::cuda {

// Returns whether a pixel's channels divide into contiguous, aligned runs of `run` channels. The
// last may end in spare ones.
bool lies_in_runs(const TypedImages& images, int run);

// The same for an output or a residual, in which each merged group must start a run.
bool lies_in_runs(const TypedImages& images, const Layout& layout, int run);

bool has_even_pixels(const TypedImages& images);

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
inline constexpr int kSwizzleBytes = 1024;               // the longest period of a swizzle
inline constexpr int kBarrierBytes = 2 * kSwizzleBytes;  // with the constants

// Returns how many consumers have enough registers for their sums.
constexpr int consumers_for(int columns) { return columns == kMaxColumns ? 2 : kMaxConsumers; }

// Along one axis, sorts the outputs into classes that have the same taps in the padding. Each of
// the first `leading` has a class of its own, and so has each from `trailing` on.
struct BorderAxis {
  int leading, trailing, classes;

  HIGHWAY_INLINE int class_of(int output) const {
    return (output < leading ? output : leading) + (output < trailing ? 0 : output - trailing + 1);
  }
  HIGHWAY_INLINE int member_of(int number) const {
    return number <= leading ? number : number - leading - 1 + trailing;
  }
};

struct HopperPlan {
  int columns;
  bool packed;         // whether the kernel with the packed epilogue runs
  int n_tiles, parts;  // a block takes one N tile, and one part of the M tiles
  int pitch;           // positions in a row
  int m_tiles, part_m_tiles;
  int strips;  // of an M tile
  int strip_taps, strip_pixels, strip_bytes;
  int strip_slots;     // for each consumer
  int weight_slots;    // of one step each
  bool resident;       // whether every step has a slot, so that the weights are loaded once
  int residual_bytes;  // for each consumer
  // Whether any tap falls outside the input, and whether shared memory has offsets for each class.
  bool pads, tabulates_borders;
  BorderAxis down, across;
  int fixed_bytes;  // ahead of the ring buffers: barriers, tables and those offsets
  int shared_bytes;
};

// Returns nothing if the geometry is beyond the limits of TMA's im2col mode, or if the rings do not
// fit the card.
std::optional<HopperPlan> plan_hopper(const ConvolveArgs& args, const Layout& layout,
                                      const Device& device, int columns);

}  // namespace highway_ext::int8::cuda
