// Makes the library believe in a smaller card than the one that it runs on.
#pragma once

#include "common/cuda/device.h"

namespace highway_ext {

inline constexpr std::array kTierNames{"basic", "ampere", "hopper"};  // in the order of Tier

// Returns `device` as the environment describes it. Throws std::invalid_argument for a bad value.
//
// HIGHWAY_EXT_CARD, such as "ampere,28,101376", gives another card's tier, multiprocessors and
// bytes of shared memory for a block. HIGHWAY_EXT_TIER caps the tier alone.
Device within_limits(Device device);

}  // namespace highway_ext
