// The vocabulary and the fixed sizes of the persistent kernels.
//
// Batch rows are independent, so a *team* of blocks takes a few *tiles* of 8 rows through the whole
// sequence, with one copy of the recurrent weights spread over its registers. A block owns one or
// two *groups* of 16 hidden units, and its warps have two roles:
//
//   multipliers   hold weights. They turn a tile's *operand* into *partial* sums.
//   cell warps    hold state. They add up partials, apply the cell, and make the next operand.
//
// Forward, the operand is h and the sums are pre-activations. Backward, the operand is the
// pre-activations' gradient and the sums are h's. While one tile is with the cell warps or on its
// way between blocks, the multipliers work on another.
#pragma once

#include "common/portable.h"

namespace highway_ext::rnn::cuda {

inline constexpr int kMultiplierWarps = 8;
inline constexpr int kCellWarps = 4;
inline constexpr int kBlockThreads = (kMultiplierWarps + kCellWarps) * kWarpSize;

// One mma multiplies a *fragment* of weights, 16 units by one *slice* of the summed dimension,
// with that slice of a tile's operand.
inline constexpr int kGroupUnits = 16;
inline constexpr int kTileRows = 8;
inline constexpr int kSliceBytes = 32;
inline constexpr int kFragmentBytes = kGroupUnits * kSliceBytes;
inline constexpr int kOperandSliceBytes = kTileRows * kSliceBytes;
inline constexpr int kPartialBytes = kGroupUnits * kTileRows * 4;

// Slices that one group of units spans.
HIGHWAY_INLINE constexpr int slices_per_group(int element_bytes) {
  return kGroupUnits * element_bytes / kSliceBytes;
}

// Groups that a block owns.
inline constexpr int kClusterBlockGroups = 2;
inline constexpr int kGridBlockGroups = 1;

// Fragments that a multiplier keeps in registers, at four registers each. The rest spill into
// shared memory. Hopper can move registers from the cell warps to the multipliers.
HIGHWAY_INLINE constexpr int resident_fragments(bool moves_registers) {
  return moves_registers ? 40 : 30;
}

// Groups that a multiplier sums for, in the grid's backward kernel.
inline constexpr int kGridBackwardHeight = 2;

// Partials that a cell thread loads together. Their number is rounded up to a multiple of this.
inline constexpr int kForwardPartialsAtOnce = 2;
inline constexpr int kBackwardPartialsAtOnce = 8;

// Room in a tile's shared memory for its barriers, and for what one cell thread of a cluster
// kernel carries from step to step. That is an odd number of 8-byte words, to spread over the
// banks.
inline constexpr int kBarrierBytes = 128;
inline constexpr int kCarriedBytes = 40;

// The bulk kernels have warps of one kind. A *crew* of four multiplies a tall tile with the weights
// of one group, and applies the cell to the sums where they are. The operand passes through a ring
// of *stages*.
inline constexpr int kCrews = 2;
inline constexpr int kCrewWarps = 4;
inline constexpr int kCrewThreads = kCrewWarps * kWarpSize;
inline constexpr int kBulkBands = 4;  // in the backward kernel
inline constexpr int kBulkTileRows = 64;
inline constexpr int kBulkSliceBytes = kBulkTileRows * kSliceBytes;
inline constexpr int kStageSlices = 4;
inline constexpr int kStageBytes = kStageSlices * kBulkSliceBytes;
inline constexpr int kFewestStages = 3;
inline constexpr int kMostStages = kBarrierBytes / 16;

// A counter in global memory gets a cache line to itself.
inline constexpr int kCounterBytes = 128;

}  // namespace highway_ext::rnn::cuda
