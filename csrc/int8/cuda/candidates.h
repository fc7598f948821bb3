// The rule that picks a dense layer's tile, in plain host code.
#pragma once

#include <vector>

#include "int8/cuda/generation.h"
#include "int8/cuda/plan.h"
#include "int8/cuda/rates.h"

namespace highway_ext::int8::cuda {

struct Candidate {
  int tile;  // an index in kTiles
  Terms terms;
  std::optional<HopperPlan> plan;
};

// Returns the tiles that can run a layer, the quickest by estimate first. They are of this
// generation, or Ampere's if Hopper's cannot. There is always one.
std::vector<Candidate> candidates_for(const ConvolveArgs& args, const Layout& layout,
                                      const Device& device, Generation generation);

}  // namespace highway_ext::int8::cuda
