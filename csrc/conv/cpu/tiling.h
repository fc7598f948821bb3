// How the outputs are divided into tasks. No two tasks write the same output.
#pragma once

#include <algorithm>

#include "conv/args.h"

namespace highway_ext::conv::cpu {

// A thread's operands and sums, about 350 KB together, are meant to stay in its L2 cache.
inline constexpr int kTileBytes = 768;     // of one channel's sums
inline constexpr int kTileChannels = 264;  // output channels
inline constexpr int kChunkSteps = 192;
// Rows are an odd number of cache lines apart, so that they do not crowd into a few sets.
inline constexpr int kPitchBytes = kTileBytes + 64;
// The output channels whose sums are in registers together.
inline constexpr int kMicroTileChannels = 6;

struct Range {
  int first, end;

  HIGHWAY_INLINE int size() const { return end - first; }
  HIGHWAY_INLINE Range within(Range other) const {
    return {std::max(first, other.first), std::min(end, other.end)};
  }
};

struct Task {
  Range pixels;    // of the output, counted through the whole batch
  Range channels;  // of the output: whole groups, or a part of one
};

class Tiling {
 public:
  // All tiles but the last hold a multiple of `pixel_unit` pixels, which divides `most_pixels`.
  Tiling(const ConvolveArgs& args, int most_pixels, int pixel_unit, int threads)
      : pixels_(args.output.batch * args.output.height * args.output.width),
        channels_(args.output.channels),
        tile_pixels_(even_share(pixels_, ceil_div(pixels_, most_pixels), pixel_unit)),
        tiles_(ceil_div(pixels_, tile_pixels_)) {
    // Each part of a group gathers the same operands again. So a group is split only if it is too
    // large for a tile, or if the threads would otherwise lack work.
    const int wanted = ceil_div(threads == 1 ? 1 : 2 * threads, tiles_);
    const int group_channels = channels_ / args.groups;
    const int groups = std::min(
        {kChunkSteps / args.steps(), kTileChannels / group_channels, args.groups / wanted});
    merged_channels_ = std::max(groups, 1) * group_channels;
    merged_groups_ = ceil_div(channels_, merged_channels_);
    const int parts = std::max(ceil_div(merged_channels_, kTileChannels),
                               groups > 0 ? 1 : ceil_div(wanted, merged_groups_));
    part_channels_ = even_share(merged_channels_, parts, kMicroTileChannels);
    parts_ = ceil_div(merged_channels_, part_channels_);
  }

  int64_t tasks() const { return int64_t{tiles_} * merged_groups_ * parts_; }

  Task task(int64_t index) const {
    const int pixel = static_cast<int>(index % tiles_) * tile_pixels_;
    const int block = static_cast<int>(index / tiles_);
    const int first_merged = block / parts_ * merged_channels_;
    const int channel = first_merged + block % parts_ * part_channels_;
    return {{pixel, std::min(pixel + tile_pixels_, pixels_)},
            {channel,
             std::min({channel + part_channels_, first_merged + merged_channels_, channels_})}};
  }

 private:
  static int even_share(int total, int shares, int unit) {
    return round_up(ceil_div(total, shares), unit);
  }

  int pixels_, channels_;
  int tile_pixels_, tiles_;
  int merged_channels_, merged_groups_;  // a merged group is one or several small groups
  int part_channels_, parts_;            // of a merged group
};

}  // namespace highway_ext::conv::cpu
