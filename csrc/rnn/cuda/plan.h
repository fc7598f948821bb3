// The rules that cut a layer into replicas, blocks and tiles. geometry.h defines the terms.
#pragma once

#include <cstddef>
#include <vector>

#include "common/cuda/device.h"
#include "rnn/args.h"
#include "rnn/cuda/geometry.h"

namespace highway_ext::rnn::cuda {

enum class Pass : uint8_t { kForward, kBackward };

enum class Path : uint8_t {
  kRow,       // persistent; one block takes one row, without tensor cores
  kBlock,     // persistent; one block holds all the weights
  kCluster,   // persistent; a replica is a cluster, and exchanges through shared memory
  kGrid,      // persistent; a replica is any set of blocks, and exchanges through L2
  kBulk,      // persistent, for large batches; it too exchanges through L2
  kTiled,     // persistent, for weights that no chip holds, and for a proj_size
  kStepwise,  // a cuBLAS product and a cell kernel for each step
  kDirect,    // forward only: one kernel for each step, which reads the weights where they lie
};

inline bool is_persistent(Path path) { return path < Path::kStepwise; }

// What a layer may use.
struct Target {
  Device device;
  bool has_mma;    // false for Pascal and Volta, whose tier is Turing's
  bool tf32;       // whether a float32 layer may round its factors to TF32
  bool both_ways;  // whether the layer has two directions, which then share the card
};

// Slots in global memory, each of which some blocks of a replica fill and others read.
struct ExchangePlan {
  int count;  // for each tile
  int bytes;
  int senders;  // that the counter waits for, or zero if the data carries stamps
};

// The grid path's last cut, which only its forward pass has: see grid_forward.cu.
inline constexpr int kCountedCut = 4;

// The product that gives one cell its sums, on the tiled path. An *item* of work is one *split* of
// the K dimension of one tile.
struct TiledProduct {
  int units;    // of a tile
  int columns;  // of a tile, which has each of the units' gates in the forward pass
  int column_tiles;
  int panels;  // in the K dimension
  int splits;
  int split_panels;
  int split_rows;  // of a tile, to which each split applies the cell
  int stage_panels;
  int band;  // tiles of rows that take a column of weights one after the other

  HIGHWAY_INLINE int row_items() const { return column_tiles * splits; }
  // Returns how many rows the cell threads take at once.
  HIGHWAY_INLINE int cell_rows() const {
    constexpr int kAll = kTiledCellThreads * kTiledCellUnits;
    return units == kNarrowUnits ? kAll / kNarrowUnits : kAll / kWideUnits;
  }
};

struct Plan {
  Path path;
  bool is_split;  // whether each float32 is multiplied as two float16s: see halves.cuh

  int replicas;  // in the launch
  int blocks;    // in a replica
  int tiles;     // that a replica works on at once
  int rounds;    // times that a replica goes through the sequence, each with new rows

  int mma_warps;  // that hold weights; on the direct path, zero unless it uses tensor cores
  int height;     // fragments that an MMA warp holds for each of its slices
  int slices;     // that an MMA warp holds; on the row path, the runs
  int partials;   // that add up to one sum

  int groups;  // that a block owns, on the block, grid and bulk paths
  int rows;    // of a tile, on the block and tiled paths
  int stages;  // in a tile's ring buffer, on the bulk and tiled paths

  // These are the grid path's.
  int cut;               // numbers the ways to cut the layer, alike for any card and batch
  int pool;              // blocks that share an operand, in the backward pass
  int group_warps;       // cell warps that divide a group's rows
  int exchanged_slices;  // in an operand that travels through L2
  bool moves_registers;  // from the cell warps to the MMA warps, as Hopper can
  bool as_turing;        // whether to use only the mma and the barriers that Turing has

  // These are the tiled path's. Its `tiles` are those of rows, and its `cut` numbers its plans.
  TiledProduct products[2];  // the layer's own cell's, and any Projection's
  int stage_bytes;

  // A block's shared memory holds the spilled weights, and then each tile's barriers, operands,
  // partials and state. The sizes of an operand and of a set of partials are for one buffer.
  int spilled_bytes;
  int operand_bytes;
  int partial_bytes;
  int tile_bytes;

  ExchangePlan operand_exchange;
  ExchangePlan partial_exchange;

  HIGHWAY_INLINE int shared_bytes() const {
    if (path == Path::kTiled) return stages * stage_bytes + partial_bytes + kTiledBarrierBytes;
    return spilled_bytes + tiles * tile_bytes;
  }
  HIGHWAY_INLINE bool is_counted() const { return path == Path::kGrid && cut == kCountedCut; }
  // Returns whether a launch leaves the workspace fit for another, as a wavefront needs.
  HIGHWAY_INLINE bool runs_in_chunks() const { return path <= Path::kGrid && !is_counted(); }
  // Returns how many groups a block computes partials for, in the grid path's backward pass.
  HIGHWAY_INLINE int column_groups() const { return blocks / pool * groups; }
  HIGHWAY_INLINE int tile_rows() const { return path == Path::kBulk ? kBulkTileRows : kTileRows; }
  HIGHWAY_INLINE int first_row(int round, int replica, int tile) const {
    return ((round * replicas + replica) * tiles + tile) * tile_rows();
  }
};

// Any layer can take this one, on any card.
Plan stepwise_plan();

// Returns the layer's plans on this path, which are none if it cannot run there. Most paths
// may have several. It reads only `layer`'s sizes.
std::vector<Plan> plans_on(Path path, Pass pass, const Layer& layer, const Target& target);

// plans_on's part for the tiled path.
std::vector<Plan> tiled_plans(Pass pass, const Layer& layer, const Device& device);

}  // namespace highway_ext::rnn::cuda
