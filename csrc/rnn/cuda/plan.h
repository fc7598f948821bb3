// The rules that cut a layer into teams, blocks and tiles (plan.cpp), and pick its path
// (choice.cpp). The terms are those of geometry.h.
#pragma once

#include <cstddef>
#include <optional>

#include "common/cuda/device.h"
#include "rnn/args.h"
#include "rnn/cuda/geometry.h"

namespace highway_ext::rnn::cuda {

enum class Pass : uint8_t { kForward, kBackward };

enum class Path : uint8_t {
  kCluster,   // persistent; a team is a cluster, and exchanges through its shared memory
  kGrid,      // persistent; a team is any set of blocks, and exchanges through L2
  kBulk,      // persistent, for large batches; it too exchanges through L2
  kStepwise,  // a cuBLAS product and a cell kernel for each step
};

// A set of buffers in global memory, each of which some blocks of a team fill and others read.
struct MailboxPlan {
  int count;  // for each tile
  int bytes;
  int senders;
};

struct Plan {
  Path path;

  int teams;   // in the launch
  int blocks;  // in a team
  int tiles;   // that a team works on at once
  int rounds;  // times that a team goes through the sequence, each with new rows

  int multipliers;  // warps with weights
  int height;       // fragments that a multiplier holds for each of its slices
  int slices;       // that a multiplier holds
  int partials;     // that add up to one sum

  bool moves_registers;  // from the cell warps to the multipliers

  int groups;  // that a block owns, on the bulk path
  int stages;  // in a tile's ring, likewise

  // A block's shared memory: spilled weights, then each tile's barriers, operands, partials and
  // carried state. The sizes of an operand and of a set of partials are for one buffer.
  int spilled_bytes;
  int operand_bytes;
  int partial_bytes;
  int tile_bytes;

  MailboxPlan operand_mail;
  MailboxPlan partial_mail;

  HIGHWAY_INLINE int shared_bytes() const { return spilled_bytes + tiles * tile_bytes; }
  HIGHWAY_INLINE int tile_rows() const { return path == Path::kBulk ? kBulkTileRows : kTileRows; }
  HIGHWAY_INLINE int first_row(int round, int team, int tile) const {
    return ((round * teams + team) * tiles + tile) * tile_rows();
  }
};

// The layer on this path, or nothing if it cannot run there. Only `layer`'s sizes are read.
// `tf32` says whether a float32 layer may use tensor cores, as the persistent paths do.
std::optional<Plan> plan_path(Path path, Pass pass, const Layer& layer, const Device& device,
                              bool tf32);

// The layer on the path that should be fastest.
Plan plan_fastest(Pass pass, const Layer& layer, const Device& device, bool tf32);

}  // namespace highway_ext::rnn::cuda
