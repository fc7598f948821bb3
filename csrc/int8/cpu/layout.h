// The CPU's prepared block: the constants, and then the panels.
//
// A panel is 16 output channels: their biases, their multipliers, and one 32-bit word of weights
// for each channel at each step of the sum. Weights have their zero point taken off, so they need
// 16 bits. In a dense layer a step is one tap of two neighbouring input channels. In a depthwise
// one it is one tap, and the word's upper half is zero.
//
// The panels of a bundle read the same input channels. A bundle is one group, or as many small
// groups as fill a panel, with zeros where an output does not read an input.
#pragma once

#include <algorithm>

#include "int8/arithmetic.h"

namespace highway_ext::int8::cpu {

inline constexpr int kPanel = 16;
static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "a word's first half must be its lower");

struct alignas(16) PanelHead {
  int32_t bias[kPanel];
  float multiplier[kPanel];
};

struct Step {
  int16_t weights[kPanel][2];
};

class Layout {
 public:
  explicit Layout(const Filter& filter) : outputs_(filter.outputs) {
    group_outputs = filter.outputs / filter.groups;
    // From eight outputs a group on, a dense step does as much.
    depthwise = filter.inputs == 1 && filter.groups > 1 && group_outputs < kPanel / 2;
    const int groups = std::clamp(kPanel / group_outputs, 1, filter.groups);
    bundle_outputs = depthwise ? kPanel : groups * group_outputs;
    bundle_inputs = depthwise ? kPanel : groups * filter.inputs;
    bundles = ceil_div(filter.outputs, bundle_outputs);
    bundle_panels = ceil_div(bundle_outputs, kPanel);
    tap_steps = depthwise ? 1 : ceil_div(bundle_inputs, 2);
    steps = tap_steps * filter.taps();
  }

  int panels() const { return bundles * bundle_panels; }
  int bundle_of(int panel) const { return panel / bundle_panels; }

  int first_output(int panel) const {
    return bundle_of(panel) * bundle_outputs + panel % bundle_panels * kPanel;
  }

  int output_count(int panel) const {
    const int end = std::min((bundle_of(panel) + 1) * bundle_outputs, outputs_);
    return std::min(end - first_output(panel), kPanel);
  }

  // In bytes, from the start of the block.
  int64_t offset_of(int panel) const {
    return kConstantsBytes + panel * (int64_t{sizeof(PanelHead)} + steps * int64_t{sizeof(Step)});
  }

  bool depthwise;
  int group_outputs;
  // A depthwise layer counts an input channel once for each output that reads it.
  int bundles, bundle_inputs, bundle_outputs, bundle_panels;
  int tap_steps, steps;

 private:
  static constexpr int kConstantsBytes = 64;  // so that a step is one cache line
  static_assert(sizeof(Constants) <= kConstantsBytes);

  int outputs_;
};

// An int8 or uint8 value, less its zero point.
class Centering {
 public:
  Centering(Element type, int zero_point)
      : flip_(static_cast<uint8_t>(-lowest(type))),
        offset_(static_cast<int16_t>(zero_point - lowest(type))) {}

  HIGHWAY_INLINE int16_t operator()(std::byte value) const {
    return static_cast<int16_t>((static_cast<uint8_t>(value) ^ flip_) - offset_);
  }

 private:
  uint8_t flip_;
  int16_t offset_;
};

}  // namespace highway_ext::int8::cpu
