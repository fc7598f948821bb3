// Cuts a convolution into tasks: a tile of output pixels, and some of the panels.
#pragma once

#include "int8/args.h"
#include "int8/cpu/layout.h"

namespace highway_ext::int8::cpu {

inline constexpr int kMaxTilePixels = 192;
inline constexpr int kTileSums = kMaxTilePixels * kPanel;  // of one panel
inline constexpr int kMaxPanels = 4;                       // that are summed together

struct Range {
  int first, count;

  int end() const { return first + count; }
};

// Maps the input's rows, or its columns, to slots of the staging buffer. Either every row from the
// tile's first to its last gets a slot, or each tap of each output does, whichever needs fewer.
class Axis {
 public:
  Axis() = default;
  Axis(int outputs, int taps, int stride, int dilation)
      : taps_(taps),
        stride_(stride),
        dilation_(dilation),
        gapless_((outputs - 1) * stride + (taps - 1) * dilation < outputs * taps) {}

  bool gapless() const { return gapless_; }
  int slot(int output, int tap) const {
    return gapless_ ? output * stride_ + tap * dilation_ : output * taps_ + tap;
  }
  int slots(int outputs) const { return slot(outputs - 1, taps_ - 1) + 1; }
  // Where a slot's pixels lie in the padded input, for a tile that starts at this output.
  int coordinate(int first_output, int slot) const {
    const int within = gapless_ ? slot : slot / taps_ * stride_ + slot % taps_ * dilation_;
    return first_output * stride_ + within;
  }

 private:
  int taps_, stride_, dilation_;
  bool gapless_;
};

struct Task {
  Range images, rows, columns;  // of the output
  Range merged_groups, panels;

  int pixels() const { return images.count * rows.count * columns.count; }
};

class Tiling {
 public:
  Tiling(const ConvolveArgs& args, const Layout& layout, int threads);

  int64_t tasks() const;
  Task task(int64_t index) const;

  // A whole tile's extent.
  int images = 1, rows, columns, merged_groups;
  Axis vertical, horizontal;
  // The staged input is [images, row slots, column slots, channels]. These count its elements.
  int64_t pixel_pitch, row_pitch, image_pitch;

 private:
  void fit(const Filter& filter);

  const TypedImages& output_;
  const Layout& layout_;
  int shares_ = 1;  // of the panels of a tile's merged groups
};

}  // namespace highway_ext::int8::cpu
