// The rules that size a launch from the shape and the card. Plain host code.
#pragma once

#include <optional>

#include "common/cuda/device.h"
#include "int8/cuda/layout.h"

namespace highway_ext::int8::cuda {

// Whether every `run` channels of a pixel are adjacent and aligned, with none left over.
bool lies_in_runs(const TypedImages& images, int run);

// Whether the short epilogue serves: 8-bit tensors in runs, with evenly spaced pixels.
bool is_packed(const ConvolveArgs& args, const Layout& layout, int run);

// The Hopper kernel's terms:
//   position  an output pixel, or a spare place at the end of its row
//   unit      kUnit consecutive positions
//   tile      `columns` output channels: 64, 128 or 256
//   crew      a warpgroup, which multiplies one unit by one tile at a time
//   strip     one chunk of the input pixels that a unit needs for `strip_taps` taps of one row
inline constexpr int kUnit = 64;
inline constexpr int kMaxColumns = 256;
inline constexpr int kMaxCrews = 4;
inline constexpr int kMaxStripSlots = 8;
inline constexpr int kMaxWeightSlots = 64;
inline constexpr int kSwizzleBytes = 1024;             // the longest period of a swizzle
inline constexpr int kFixedBytes = 4 * kSwizzleBytes;  // of shared memory, for barriers and Terms

// As many as have registers for their sums.
constexpr int crews_for(int columns) { return columns == kMaxColumns ? 2 : kMaxCrews; }

struct HopperPlan {
  int columns;
  int tiles, parts;  // a block takes one tile, and one part of the units
  int pitch;         // positions in a row
  int units, part_units;
  int strips;  // of a unit
  int strip_taps, strip_pixels, strip_bytes;
  int strip_slots;     // for each crew
  int weight_slots;    // of one step each
  bool resident;       // whether every step has a slot, so that the weights are loaded once
  int residual_bytes;  // for each crew
  int shared_bytes;
};

// The fastest plan, or the one with this many columns. Empty if the copy engine cannot walk the
// geometry.
std::optional<HopperPlan> plan_hopper(const ConvolveArgs& args, const Layout& layout,
                                      const Device& device, std::optional<int> columns);

}  // namespace highway_ext::int8::cuda
