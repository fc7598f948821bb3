// What a kernel's plan needs to know about a card.
#pragma once

#include <array>
#include <cstdint>
#include <stdexcept>

namespace highway_ext {

// The kernels that can run: it depends on the card and on the code that was compiled for it.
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
  // How many clusters of each size run at once, with one block on a multiprocessor.
  std::array<int, kMaxClusterBlocks + 1> resident_clusters;
};

// The driver refused a launch whose blocks cannot be resident together. A context may have only a
// part of the card that Device describes.
struct NoRoom : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Throws if this build has no code for the current card.
const Device& current_device();

}  // namespace highway_ext
