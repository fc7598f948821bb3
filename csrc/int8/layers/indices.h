// Maps an item's number to its coordinates.
#pragma once

#include "common/divisor.h"
#include "int8/layers/args.h"

namespace highway_ext::int8::layers {

HIGHWAY_INLINE int smaller(int a, int b) { return a < b ? a : b; }
HIGHWAY_INLINE int larger(int a, int b) { return a > b ? a : b; }

inline uint32_t pixels_of(const TypedImages& images) {
  return static_cast<uint32_t>(images.batch) * images.height * images.width;
}

inline uint32_t elements_of(const TypedImages& images) {
  return pixels_of(images) * images.channels;
}

inline uint32_t runs_of(const TypedImages& images, int run) {
  return pixels_of(images) * ceil_div(images.channels, run);
}

inline uint32_t pitch_of(const TypedImages& images) {
  return static_cast<uint32_t>(images.column_stride);
}

// Numbers the runs of an output in the order they lie in memory, and finds an input's pixels.
template <int kRun>
class Grid {
 public:
  struct Place {
    int y, x;         // in the output
    uint32_t first;   // the offset of this run's channels in the input image's first pixel
    uint32_t target;  // the run's offset in the output
  };

  Grid(const TypedImages& input, const TypedImages& output)
      : height(input.height),
        width(input.width),
        pitch(pitch_of(input)),
        runs_(ceil_div(output.channels, kRun)),
        columns_(output.width),
        rows_(output.height),
        row_bytes_(pitch * width),
        image_bytes_(row_bytes_ * height),
        output_pitch_(pitch_of(output)) {}

  HIGHWAY_INLINE Place place_of(uint32_t item) const {
    const uint32_t channel = runs_.split(item) * kRun;
    const uint32_t target = item * output_pitch_ + channel;
    const auto x = static_cast<int>(columns_.split(item));
    const auto y = static_cast<int>(rows_.split(item));
    return {y, x, item * image_bytes_ + channel, target};
  }

  HIGHWAY_INLINE uint32_t offset_of(const Place& place, int y, int x) const {
    return place.first + y * row_bytes_ + x * pitch;
  }

  int height, width;  // of the input
  uint32_t pitch;

 private:
  Divisor runs_, columns_, rows_;
  uint32_t row_bytes_, image_bytes_, output_pitch_;
};

}  // namespace highway_ext::int8::layers
