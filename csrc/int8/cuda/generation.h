// Which instructions multiply bytes. It refines Tier, whose lowest spans cards with and without
// tensor cores.
#pragma once

#include <algorithm>

#include "common/cuda/device.h"

namespace highway_ext::int8::cuda {

enum class Generation : uint8_t {
  kPascal,  // dp4a, on any card without tensor cores for int8
  kTuring,  // mma.m8n8k16 and ldmatrix
  kAmpere,  // mma.m16n8k32 and cp.async
  kHopper,  // wgmma and TMA
};

constexpr Tier tier_of(Generation generation) {
  return static_cast<Tier>(std::max(static_cast<int>(generation) - 1, 0));
}

// Returns the newest generation that the current card can run, in this build.
Generation best_generation();

}  // namespace highway_ext::int8::cuda
