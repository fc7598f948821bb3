// Lets a test choose the GPU path, and ask which one ran. Both are process-wide, since autograd
// runs the backward pass on a thread of its own.
#pragma once

#include <functional>
#include <optional>

#include "rnn/cuda/plan.h"

namespace highway_ext::rnn::cuda {

// Makes every layer take this path. With `one_replica`, the plan has a single replica, so that a
// small batch gets as many tiles and rounds as a large one would; on the tiled path, it has as few
// blocks as it can. With `cut`, it is the plan of
// that number, and not the one that should be quickest.
void force_path(std::optional<Path> path, bool one_replica, std::optional<int> cut);

// Makes the two directions of a layer always run one after the other.
void force_in_turn(bool in_turn);

// Returns the path that the latest pass of this kind took.
std::optional<Path> last_path(Pass pass);

// Describes the current card.
Target current_target(bool tf32, bool both_ways);

// Returns the forced path's plan, or else what `pick` makes of the candidates. Returns nothing if a
// path is forced and the layer cannot take it.
std::optional<Plan> choose_plan(Pass pass, const Layer& layer, const Target& target,
                                const std::function<Plan(const std::vector<Plan>&)>& pick);

// Plans the stepwise path, for a pass whose own plan the driver has refused. Returns nothing if
// that plan was forced.
std::optional<Plan> fallback_plan(Pass pass);

// Returns whether a layer's two directions are to run at once on the current card.
bool run_side_by_side(const Plan& plan, const Layer& layer);

}  // namespace highway_ext::rnn::cuda
