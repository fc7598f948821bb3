// Ranks a layer's plans by an estimate of each one's time for a step.
#pragma once

#include <vector>

#include "rnn/cuda/rates.h"

namespace highway_ext::rnn::cuda {

// Returns whether a layer's two directions would run at once, each on half of the card.
bool fit_side_by_side(const Plan& plan, const Layer& layer, const Device& device);

// Returns the amounts of work in one step of a plan. Times their rates, they add up to its time.
Terms terms_of(const Plan& plan, Pass pass, const Layer& layer, const Device& device);

double step_microseconds(const Plan& plan, Pass pass, const Layer& layer, const Device& device);

// Returns how many launches of a persistent plan the card can run at once.
int launches_at_once(const Plan& plan, const Device& device);

// Returns the layer's plans on one path, with the one that should be quickest first.
std::vector<Plan> ranked_plans_on(Path path, Pass pass, const Layer& layer, const Target& target);

// The same for all paths, without the plans that have no chance. It is never empty.
std::vector<Plan> candidate_plans(Pass pass, const Layer& layer, const Target& target);

}  // namespace highway_ext::rnn::cuda
