// The parts that the two cluster kernels share: the roles' registers, and the order of work.
#pragma once

#include "rnn/cuda/tile.cuh"

namespace highway_ext::rnn::cuda {

// All four cell warps work on one tile at a time, since that is the quickest way through it.
inline constexpr int kClusterCellUnits =
    kClusterBlockGroups * kGroupUnits * kTileRows / (kCellWarps * kWarpSize);

// A block starts with 168 registers a thread.
inline constexpr int kMmaRegisters = 208;
inline constexpr int kCellRegisters = 88;
static_assert(kMmaWarps * kMmaRegisters + kCellWarps * kCellRegisters <=
              (kMmaWarps + kCellWarps) * 168);

// Runs the block's two roles. `multiply` gets the warp's index, and `run_cells` the thread's.
template <typename Multiply, typename RunCells>
__device__ __forceinline__ void run_cluster_roles(const Plan& plan, Multiply multiply,
                                                  RunCells run_cells) {
  // A block must not send to a peer before the peer has initialised its barriers, and must not exit
  // while data is on its way to it.
  ptx::barrier_cluster_sync();
  const int warp = warp_index();
  if (warp < kMmaWarps) {
    ptx::setmaxnreg_inc<kMmaRegisters>();
    if (warp < plan.mma_warps) multiply(warp);
    ptx::barrier_cluster_sync();
  } else {
    ptx::setmaxnreg_dec<kCellRegisters>();
    run_cells(threadIdx.x - kMmaWarps * kWarpSize);
    ptx::barrier_cluster_sync();
  }
}

}  // namespace highway_ext::rnn::cuda
