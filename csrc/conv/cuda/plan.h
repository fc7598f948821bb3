// The rule that picks a kernel, in plain host code. The choice never changes a result.
#pragma once

#include "conv/args.h"

namespace highway_ext::conv::cuda {

// A tiled kernel is named for its block's pixels and channels.
enum class Kernel : uint8_t { kDirect, k64x64, k128x64, k64x128 };

struct Tile {
  int pixels, channels;
};

constexpr Tile tile_of(Kernel kernel) {
  return {kernel == Kernel::k128x64 ? 128 : 64, kernel == Kernel::k64x128 ? 128 : 64};
}

inline constexpr int kStageSteps = 16;
// A tiled kernel keeps one bit for each row and each column of the filter.
inline constexpr int kMaxRowsAndColumns = 31;

bool can_run(Kernel kernel, const ConvolveArgs& args);
Kernel fastest_kernel(const ConvolveArgs& args, int multiprocessors);

}  // namespace highway_ext::conv::cuda
