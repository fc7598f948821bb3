// What the two grid kernels share: the split between the roles.
//
// A trip through L2 takes several times as long as a tile's product, so each cell warp looks after
// one tile alone, and waits for that tile's mail while the multipliers work on the others.
#pragma once

#include "rnn/cuda/mailboxes.cuh"

namespace highway_ext::rnn::cuda {

inline constexpr int kGridCellUnits = kGridBlockGroups * kGroupUnits * kTileRows / kWarpSize;

using GridTile = Tile</*kOperands=*/1, /*kPartialSets=*/1>;

// Runs the block's two roles. `multiply` gets the warp's index, and `run_cells` its tile's.
template <bool kMovesRegisters, typename Multiply, typename RunCells>
__device__ __forceinline__ void run_grid_roles(const Plan& plan, Multiply multiply,
                                               RunCells run_cells) {
  GridTile::init_all(plan, /*operand_warps=*/1);
  __syncthreads();
  const int warp = warp_index();
  if (warp < kMultiplierWarps) {
    if constexpr (kMovesRegisters) ptx::grow_registers<200>();
    if (warp < plan.multipliers) multiply(warp);
  } else {
    if constexpr (kMovesRegisters) ptx::shrink_registers<104>();
    if (warp - kMultiplierWarps < plan.tiles) run_cells(warp - kMultiplierWarps);
  }
}

}  // namespace highway_ext::rnn::cuda
