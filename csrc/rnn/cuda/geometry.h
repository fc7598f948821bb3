// The terms and the fixed sizes of the persistent kernels.
//
// Batch rows are independent. A *replica* is a set of blocks that together hold one copy of the
// recurrent weights in their registers. It takes a few *tiles* of 8 rows through the whole
// sequence. A block owns a few *groups* of 16 hidden units, and its warps have two roles:
//
//   MMA warps    hold the weights. They multiply a tile's *operand* into *partial* sums.
//   cell warps   hold the state. They add up partials, apply the cell, and write the next operand.
//
// In the forward pass, the operand is h and the sums are the pre-activations. In the backward pass,
// the operand is the gradient of the pre-activations and the sums are the gradient of h. While one
// tile is with the cell warps or on its way between blocks, the MMA warps work on another.
#pragma once

#include "common/portable.h"

namespace highway_ext::rnn::cuda {

inline constexpr int kMmaWarps = 8;
inline constexpr int kCellWarps = 4;
inline constexpr int kBlockThreads = (kMmaWarps + kCellWarps) * kWarpSize;

// One mma multiplies a *fragment* of weights by one *slice* of a tile's operand. A slice is 32
// bytes of the summed (K) dimension, and a fragment is 16 units by one slice.
inline constexpr int kGroupUnits = 16;
inline constexpr int kTileRows = 8;
inline constexpr int kSliceBytes = 32;
inline constexpr int kFragmentBytes = kGroupUnits * kSliceBytes;
inline constexpr int kOperandSliceBytes = kTileRows * kSliceBytes;
inline constexpr int kPartialBytes = kGroupUnits * kTileRows * 4;

// Returns the number of slices that one group of units spans.
HIGHWAY_INLINE constexpr int slices_per_group(int element_bytes) {
  return kGroupUnits * element_bytes / kSliceBytes;
}

// The number of groups that a block owns. On the grid path it has a cell warp for each.
inline constexpr int kClusterBlockGroups = 2;
inline constexpr int kGridMostGroups = 2;

// An MMA warp keeps this many fragments in registers, at four registers each. The rest spill into
// shared memory. The cluster kernels move registers from the cell warps to the MMA warps.
inline constexpr int kClusterResidentFragments = 40;
inline constexpr int kGridResidentFragments = 30;
// A warp that polls for its own operand needs registers for a *run* of so many slices. It has a few
// more to spare if the run is its only one.
inline constexpr int kPolledSlices = 8;
HIGHWAY_INLINE constexpr int longest_run(int height, bool is_split) {
  return is_split ? kPolledSlices : height > 4 ? 10 : 12;
}

HIGHWAY_INLINE constexpr int forward_resident_fragments(bool is_counted, bool moves_registers) {
  return !is_counted ? 25 : moves_registers ? kClusterResidentFragments : kGridResidentFragments;
}

// Split weights (split_weights.cuh) lie in pairs of slices, and leave more registers to the sums.
HIGHWAY_INLINE constexpr int resident_slices(int fragments, int height, bool is_split) {
  return is_split ? fragments * 4 / 5 / height / 2 * 2 : fragments / height;
}

// A cell thread of the grid path's backward kernel has registers for this many partials.
inline constexpr int kGridMostSplits = 16;

// On the grid path, a slice of a 16-bit operand travels with this much more: see stamps.cuh.
inline constexpr int kDisplacedBytes = 32;

// A cluster's cell thread loads this many partials together. The plan rounds their number up to a
// multiple.
inline constexpr int kForwardPartialsAtOnce = 2;
inline constexpr int kBackwardPartialsAtOnce = 8;

// A tile's shared memory has room for its barriers, and in the cluster kernels for each cell
// thread's state. The state is an odd number of 8-byte words, which avoids bank conflicts.
inline constexpr int kBarrierBytes = 128;
inline constexpr int kStateBytes = 40;

// On the row path a replica is one block, and takes one row. Its threads hold the weights as
// floats, in *runs* of units. More runs or gates would not fit in their registers.
inline constexpr int kRowTurns = 4, kRowRunUnits = 32, kRowMostRuns = 3;
HIGHWAY_INLINE constexpr bool fits_row_path(int gates, int runs) {
  return runs <= kRowMostRuns && gates * runs <= 12;
}

// On the block path a replica is one block, with a warp for each group, which has both roles.
inline constexpr int kBlockMostGroups = 8;
inline constexpr int kBlockResidentFragments = 32;
// A warp whose weights are one fragment high keeps this many sums, and its slices are a multiple.
inline constexpr int kFlatAccumulators = 4;

// The bulk kernels do not divide these roles. A consumer warpgroup multiplies a tile of 64 rows by
// the weights of one group, and applies the cell to the sums in its registers. A producer warp
// brings it the operand through a ring buffer of *stages*.
inline constexpr int kConsumers = 2;
inline constexpr int kBulkSplits = 4;  // of the K dimension, in the backward kernel
inline constexpr int kBulkTileRows = 64;
inline constexpr int kBulkSliceBytes = kBulkTileRows * kSliceBytes;
inline constexpr int kStageSlices = 4;
inline constexpr int kStageBytes = kStageSlices * kBulkSliceBytes;
inline constexpr int kFewestStages = 3;
inline constexpr int kMostStages = kBarrierBytes / 16;

// The tiled kernels stream both factors through a ring, in *panels* of this many bytes of the K
// dimension. A tile has up to two wgmmas' rows. A cell thread takes a few units of one row at a
// time.
inline constexpr int kPanelBytes = kStageSlices * kSliceBytes;
inline constexpr int kTiledRows = 2 * kBulkTileRows;
inline constexpr int kNarrowUnits = 32, kWideUnits = 128;
inline constexpr int kTiledCellThreads = 2 * kWarpgroupThreads, kTiledCellUnits = 4;
inline constexpr int kTiledMostSplits = 8, kTiledMostStages = 8;
inline constexpr int kTiledBarrierBytes = 16 * (kTiledMostStages + 3);

// A block of the direct path owns this many units, of a tile whose rows depend on how it
// multiplies.
inline constexpr int kDirectUnits = 4;
inline constexpr int kDirectFmaRows = 4;
inline constexpr int kDirectMmaRows = 32;

// A counter in global memory gets a cache line to itself.
inline constexpr int kCounterBytes = 128;

}  // namespace highway_ext::rnn::cuda
