// What each kind of work costs on each tier of card.
#pragma once

#include <array>

#include "rnn/cuda/plan.h"

namespace highway_ext::rnn::cuda {

// Amounts of work, or the microseconds for a unit of each. choice.cpp says what they are on each
// path. Those that a path does not have are zero.
using Terms = std::array<double, 18>;

// The tier must have the plan's path, which must not be the direct one.
const Terms& rates_of(Tier tier, const Plan& plan, Pass pass);

}  // namespace highway_ext::rnn::cuda
