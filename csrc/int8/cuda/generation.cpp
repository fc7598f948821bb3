#include "int8/cuda/generation.h"

#include "common/cuda/turing.h"

namespace highway_ext::int8::cuda {

Generation best_generation() {
  const Tier tier = current_device().tier;
  if (tier == Tier::kBasic) {
    return has_turing_tensor_cores() ? Generation::kTuring : Generation::kPascal;
  }
  return tier == Tier::kAmpere ? Generation::kAmpere : Generation::kHopper;
}

}  // namespace highway_ext::int8::cuda
