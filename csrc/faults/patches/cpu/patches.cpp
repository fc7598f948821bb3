// Gathers and compares patches on the CPU.
#include <algorithm>

#include "common/cpu/runtime.h"
#include "faults/patches/pixel.h"

namespace highway_ext::faults::patches::cpu {
namespace {

// Neighbouring pixels share cache lines, so a task is a few channels of many of them.
constexpr int kTaskPixels = 64, kTaskChannels = 4 * kRun;

}  // namespace

void gather(const GatherArgs& args) {
  const int pixels = args.output.batch * args.output.width, channels = args.patches.clean.channels;
  with_bits(args.patches.element_bytes, [&](auto bits) {
    parallel_for(0, ceil_div(pixels, kTaskPixels), 1, [&](int64_t begin, int64_t end) {
      for (auto first = static_cast<int>(begin * kTaskPixels); first < end * kTaskPixels;
           first += kTaskPixels) {
        for (int channel = 0; channel < channels; channel += kTaskChannels) {
          for (int pixel = first; pixel < std::min(first + kTaskPixels, pixels); ++pixel) {
            gather_pixel<decltype(bits)>(args, pixel,
                                         {channel, std::min(channel + kTaskChannels, channels)});
          }
        }
      }
    });
  });
}

void compare(const CompareArgs& args) {
  with_bits(args.patches.element_bytes, [&](auto bits) {
    for (int pixel = 0; pixel < args.pixels; ++pixel) {
      compare_pixel<decltype(bits)>(
          args, pixel, {0, args.patches.clean.channels},
          [](int& extent, int value) { extent = std::max(extent, value); });
    }
  });
}

}  // namespace highway_ext::faults::patches::cpu
