// What a kernel's plan needs to know about a card.
#pragma once

#include <array>
#include <cstdint>
#include <stdexcept>

namespace highway_ext {

// Which kernels a card can run. That depends on the card, and on the code that was compiled for it.
enum class Tier : uint8_t {
  kBasic,
  kAmpere,  // mma.sync, cp.async, mbarrier
  kHopper,  // sm_90a: clusters and setmaxnreg too
};

inline constexpr int kMaxClusterBlocks = 16;

struct Device {
  Tier tier;
  int multiprocessors;
  int shared_bytes;  // the most that one block can have
  bool cooperative;  // whether a launch can demand that all its blocks are resident
  // For each cluster size, how many clusters can run at once with one block on each multiprocessor.
  std::array<int, kMaxClusterBlocks + 1> resident_clusters;
};

// Thrown when the driver refuses a launch because its blocks cannot all be resident. This can
// happen to a valid plan, since a CUDA context may have only a part of the card that Device
// describes.
struct OutOfResources : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Describes the current card, within the limits of limits.h. Throws if this build has no code for
// it.
const Device& current_device();

}  // namespace highway_ext
