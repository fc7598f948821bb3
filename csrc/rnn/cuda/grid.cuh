// The part that the two grid kernels share: the division into roles.
//
// A round trip through L2 takes several times as long as a tile's product. So each cell warp owns
// one tile, and waits for that tile's data while the MMA warps work on the other tiles.
#pragma once

#include "rnn/cuda/exchange.cuh"

namespace highway_ext::rnn::cuda {

inline constexpr int kGridCellUnits = kGridBlockGroups * kGroupUnits * kTileRows / kWarpSize;

using GridTile = Tile</*kOperands=*/1, /*kPartialSets=*/1>;

// Runs the block's two roles. `multiply` gets the warp's index, and `run_cells` the tile's index.
template <bool kMovesRegisters, typename Multiply, typename RunCells>
__device__ __forceinline__ void run_grid_roles(const Plan& plan, Multiply multiply,
                                               RunCells run_cells) {
  GridTile::init_all(plan, /*operand_warps=*/1);
  __syncthreads();
  const int warp = warp_index();
  if (warp < kMmaWarps) {
    if constexpr (kMovesRegisters) ptx::setmaxnreg_inc<200>();
    if (warp < plan.mma_warps) multiply(warp);
  } else {
    if constexpr (kMovesRegisters) ptx::setmaxnreg_dec<104>();
    if (warp - kMmaWarps < plan.tiles) run_cells(warp - kMmaWarps);
  }
}

}  // namespace highway_ext::rnn::cuda
