// Where the tiled path's buffers lie in a Workspace. tiled.cuh says what they are for.
#pragma once

#include <array>

#include "common/divisor.h"
#include "rnn/cuda/workspace.h"

namespace highway_ext::rnn::cuda {

// What the even rounds use, or the odd ones.
struct TiledPhase {
  TiledProduct product;
  Divisor splits, band_tiles;
  const std::byte* weights;
  std::byte* operand;        // [tiles, panels, rows] rows of a panel
  std::byte* partials;       // each item's sums, if the product has splits
  std::byte* tile_counters;  // of the partials that have been stored, likewise
};

struct TiledLaunch {
  TiledPhase phases[2];
  std::byte* row_counters;  // for each tile of rows, of the items that have been finished
  void* carried;            // as in StepBuffers
  void* unread;             // for share_out
  int rounds;
};

// The offsets of those buffers.
class TiledLayout {
 public:
  TiledLayout(const Plan& plan, const Layer& layer);

  // Unless `takes_last_round`, the launch ends with the first step of a backward pass.
  TiledLaunch launch(const Workspace& workspace, bool takes_last_round) const;

  int64_t zeroed_bytes = 0;  // at the start of the exchange
  int64_t exchange_bytes = 0;
  int64_t packed_bytes = 0;
  std::array<int64_t, 2> weights{};  // for each of the plan's products

 private:
  int product_in(int phase) const { return phase == 0 && layer_.proj_size > 0 ? 1 : 0; }

  const Plan& plan_;
  const Layer& layer_;
  std::array<int64_t, 2> operands_{}, tile_counters_{};  // for each phase
  std::array<int64_t, 2> partials_{};                    // for each product
  int64_t carried_ = 0, unread_ = 0;
};

void add_tilings(Pass pass, const Layer& layer, const Plan& plan, const RecurrentWeights& weights,
                 const Workspace& workspace, std::vector<Tiling>& tilings);

}  // namespace highway_ext::rnn::cuda
