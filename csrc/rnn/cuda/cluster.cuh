// What the two cluster kernels share: the register split between the roles, and the order of work.
#pragma once

#include "rnn/cuda/tile.cuh"

namespace highway_ext::rnn::cuda {

// All four cell warps work on one tile at a time, since that is the quickest way through it.
inline constexpr int kClusterCellUnits =
    kClusterBlockGroups * kGroupUnits * kTileRows / (kCellWarps * kWarpSize);

// A block starts with 168 registers a thread.
inline constexpr int kMultiplierRegisters = 208;
inline constexpr int kCellRegisters = 88;
static_assert(kMultiplierWarps * kMultiplierRegisters + kCellWarps * kCellRegisters <=
              (kMultiplierWarps + kCellWarps) * 168);

// A tile at one of its steps. Both roles take every tile through a beat before the next beat.
struct Turn {
  int beat = 0;
  int tile = 0;

  __device__ Turn next(const Plan& plan) const {
    return tile + 1 < plan.tiles ? Turn{beat, tile + 1} : Turn{beat + 1, 0};
  }

  // Of what is double-buffered.
  __device__ int buffer() const { return beat & 1; }
  __device__ int phase() const { return beat >> 1; }
};

// Runs the block's two roles. `multiply` gets the warp's index, and `run_cells` the thread's.
template <typename Multiply, typename RunCells>
__device__ __forceinline__ void run_cluster_roles(const Plan& plan, Multiply multiply,
                                                  RunCells run_cells) {
  // No block may send to a peer before that has its barriers, or leave while data is on its way.
  ptx::sync_cluster();
  const int warp = warp_index();
  if (warp < kMultiplierWarps) {
    ptx::grow_registers<kMultiplierRegisters>();
    if (warp < plan.multipliers) multiply(warp);
    ptx::sync_cluster();
  } else {
    ptx::shrink_registers<kCellRegisters>();
    run_cells(threadIdx.x - kMultiplierWarps * kWarpSize);
    ptx::sync_cluster();
  }
}

}  // namespace highway_ext::rnn::cuda
