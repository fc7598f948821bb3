// The layout of the CPU's prepared block, which holds a header, the panels, and for a curve a
// PanelCurve for each panel.
//
// A panel holds 16 output channels: their biases, their multipliers, and one 32-bit word of weights
// for each channel at each step of the sum. Weights have their zero point subtracted, so they need
// 16 bits. In a dense layer a step is one tap of two neighbouring input channels. In a depthwise
// layer it is one tap, and the word's upper half is zero.
//
// With VNNI, a dense layer whose weights fit int8 has *quads* instead: a step is one tap of four
// input channels, and the input stays in bytes, with its zero point. One more Step follows, with
// what each sum starts from: the bias, less what that zero point adds. Quads fill only a part of
// the block, whose size never depends on the processor, since torch.compile's cache on disk holds
// it.
//
// The panels of a *merged group* read the same input channels. A merged group is one group, or as
// many small groups as fill a panel, with zeros where an output does not read an input.
#pragma once

#include <algorithm>

#include "int8/arithmetic.h"

namespace highway_ext::int8::cpu {

inline constexpr int kPanel = 16;
static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "a word's first half must be its lower");

struct Header {
  Constants constants;
  bool quads;
};

struct alignas(16) PanelHead {
  int32_t bias[kPanel];
  float multiplier[kPanel];
};

struct PanelCurve {
  float gain[kPanel], slope[kPanel];
};

union Step {
  int16_t pairs[kPanel][2];
  int8_t quads[kPanel][4];
  uint32_t starts[kPanel];
};

class Layout {
 public:
  Layout(const Filter& filter, bool may_use_quads)
      : curved(filter.curved), outputs_(filter.outputs) {
    group_outputs = filter.outputs / filter.groups;
    // With eight or more outputs in a group, the dense kernel does as much work in a step.
    depthwise = filter.inputs == 1 && filter.groups > 1 && group_outputs < kPanel / 2;
    const int groups = std::clamp(kPanel / group_outputs, 1, filter.groups);
    merged_outputs = depthwise ? kPanel : groups * group_outputs;
    merged_inputs = depthwise ? kPanel : groups * filter.inputs;
    merged_groups = ceil_div(filter.outputs, merged_outputs);
    merged_panels = ceil_div(merged_outputs, kPanel);
    quads = may_use_quads && filter.symmetric && !depthwise && merged_inputs > 2;
    step_inputs = quads ? 4 : 2;
    tap_steps = depthwise ? 1 : ceil_div(merged_inputs, step_inputs);
    steps = tap_steps * filter.taps();
  }

  int panels() const { return merged_groups * merged_panels; }
  int merged_group_of(int panel) const { return panel / merged_panels; }

  int first_output(int panel) const {
    return merged_group_of(panel) * merged_outputs + panel % merged_panels * kPanel;
  }

  int output_count(int panel) const {
    const int end = std::min((merged_group_of(panel) + 1) * merged_outputs, outputs_);
    return std::min(end - first_output(panel), kPanel);
  }

  int64_t panel_bytes() const {
    return int64_t{sizeof(PanelHead)} + (steps + (quads ? 1 : 0)) * int64_t{sizeof(Step)};
  }

  // Returns a panel's offset in bytes from the start of the block.
  int64_t offset_of(int panel) const { return kHeaderBytes + panel * panel_bytes(); }

  int64_t offset_of_curve(int panel) const {
    return offset_of(panels()) + panel * int64_t{sizeof(PanelCurve)};
  }

  int64_t bytes() const { return offset_of_curve(curved ? panels() : 0); }

  bool curved, depthwise, quads;
  int group_outputs;
  // A depthwise layer counts an input channel once for each output that reads it.
  int merged_groups, merged_inputs, merged_outputs, merged_panels;
  int step_inputs, tap_steps, steps;

 private:
  static constexpr int kHeaderBytes = 64;  // so that a step is one cache line
  static_assert(sizeof(Header) <= kHeaderBytes);

  int outputs_;
};

// Subtracts the zero point from an int8 or uint8 value.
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
