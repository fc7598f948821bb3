// Checks a convolution's output against its input, reading each once.
//
// At a pixel, each *run* of a few adjacent channels has a Share, and the shares are added in order:
// first those of the input's runs, and then the output's. So no result depends on the batch, the
// layout or the device.
//   an input run:  difference = the chain of fma(input, expected) over its taps, and within each
//                               tap over its channels. Padding is left out.
//                  slack      = the chain of fma(largest |input|, slack) over its taps
//   an output run: difference = minus the sum of its values
//                  slack      = in 16 bits, narrowing times the sum of their sizes, or else 0
#pragma once

#include <cmath>

#include "common/images.h"
#include "common/kernel.h"

namespace highway_ext::faults::checksums {

inline constexpr int kMostRun = 16;

// These are in the accumulator type, as `expected` and `slack` are.
enum Constant : uint8_t { kBiasSum, kFloor, kNarrowing, kConstants };

// No tensor is empty.
struct CheckArgs {
  Dtype dtype;  // of the input and the output
  Images input, output;
  const void* expected;   // [runs, taps.y, taps.x, run], on a 16-byte boundary
  const void* slack;      // [runs, taps.y, taps.x]
  const void* constants;  // [kConstants]
  int run, output_run;    // each divides its tensor's channels
  Pair taps, stride, dilation, padding;
  bool* alarms;  // [batch], false on entry

  HIGHWAY_INLINE int runs() const { return input.channels / run; }
  HIGHWAY_INLINE int output_runs() const { return output.channels / output_run; }
};
HIGHWAY_DECLARE_KERNEL(check, CheckArgs);

template <typename Sum>
struct Share {
  Sum difference, slack;
};

// NaN raises one too, and so does an infinite difference beside an infinite slack.
template <typename Sum>
HIGHWAY_INLINE bool raises_alarm(const CheckArgs& args, Share<Sum> total) {
  const auto* constants = static_cast<const Sum*>(args.constants);
  return !(std::fabs(total.difference + constants[kBiasSum]) - (total.slack + constants[kFloor]) <=
           0);
}

}  // namespace highway_ext::faults::checksums
