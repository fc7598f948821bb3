// Lets a test choose the GPU path, and ask which one ran. Both are process-wide, since autograd
// runs the backward pass on a thread of its own.
#pragma once

#include <optional>

#include "rnn/cuda/plan.h"

namespace highway_ext::rnn::cuda {

// Makes every layer take this path. With `one_replica`, the plan has a single replica, so that a
// small batch gets as many tiles and rounds as a large one would.
void force_path(std::optional<Path> path, bool one_replica);

// Makes the two directions of a layer always run one after the other.
void force_in_turn(bool in_turn);

// Returns the path that the latest pass of this kind took.
std::optional<Path> last_path(Pass pass);

// Plans the forced path, or else the fastest, for the current card. Returns nothing if a path is
// forced and the layer cannot take it.
std::optional<Plan> choose_plan(Pass pass, const Layer& layer, bool tf32);

// Plans the stepwise path, for a pass whose own plan the driver has refused. Returns nothing if
// that plan was forced.
std::optional<Plan> fallback_plan(Pass pass);

// Returns whether a layer's two directions should run at once, each on half of the card.
bool fit_side_by_side(const Plan& plan, const Layer& layer);

}  // namespace highway_ext::rnn::cuda
