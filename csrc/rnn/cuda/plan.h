// The rules that cut a layer into replicas, blocks and tiles (plan.cpp), and that pick its path
// (choice.cpp). geometry.h defines the terms.
#pragma once

#include <cstddef>
#include <optional>

#include "common/cuda/device.h"
#include "rnn/args.h"
#include "rnn/cuda/geometry.h"

namespace highway_ext::rnn::cuda {

enum class Pass : uint8_t { kForward, kBackward };

enum class Path : uint8_t {
  kCluster,   // persistent; a replica is a cluster, and exchanges through shared memory
  kGrid,      // persistent; a replica is any set of blocks, and exchanges through L2
  kBulk,      // persistent, for large batches; it too exchanges through L2
  kStepwise,  // a cuBLAS product and a cell kernel for each step
  kDirect,    // forward only: one kernel for each step, which reads the weights where they lie
};

inline bool is_persistent(Path path) { return path < Path::kStepwise; }

// Slots in global memory, each of which some blocks of a replica fill and others read.
struct ExchangePlan {
  int count;  // for each tile
  int bytes;
  int senders;
};

struct Plan {
  Path path;

  int replicas;  // in the launch
  int blocks;    // in a replica
  int tiles;     // that a replica works on at once
  int rounds;    // times that a replica goes through the sequence, each with new rows

  int mma_warps;  // that hold weights; on the direct path, zero unless it uses tensor cores
  int height;     // fragments that an MMA warp holds for each of its slices
  int slices;     // that an MMA warp holds
  int partials;   // that add up to one sum

  bool moves_registers;  // from the cell warps to the MMA warps

  int groups;  // that a block owns, on the bulk path
  int stages;  // in a tile's ring buffer, on the bulk path

  // A block's shared memory holds the spilled weights, and then each tile's barriers, operands,
  // partials and state. The sizes of an operand and of a set of partials are for one buffer.
  int spilled_bytes;
  int operand_bytes;
  int partial_bytes;
  int tile_bytes;

  ExchangePlan operand_exchange;
  ExchangePlan partial_exchange;

  HIGHWAY_INLINE int shared_bytes() const { return spilled_bytes + tiles * tile_bytes; }
  HIGHWAY_INLINE int tile_rows() const { return path == Path::kBulk ? kBulkTileRows : kTileRows; }
  HIGHWAY_INLINE int first_row(int round, int replica, int tile) const {
    return ((round * replicas + replica) * tiles + tile) * tile_rows();
  }
};

// Any layer can take this one, on any card.
Plan stepwise_plan();

// Plans the layer on this path, or returns nothing if it cannot run there. It reads only `layer`'s
// sizes. `tf32` says whether a float32 layer may use tensor cores, which the persistent paths need.
std::optional<Plan> plan_path(Path path, Pass pass, const Layer& layer, const Device& device,
                              bool tf32);

// Plans the layer on the path that the cost model expects to be fastest.
Plan plan_fastest(Pass pass, const Layer& layer, const Device& device, bool tf32);

}  // namespace highway_ext::rnn::cuda
