// A batch of images, as the kernels of both convolutions take it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/portable.h"

namespace highway_ext {

// Kernels count a batch's pixels, padding included, and a filter's weights in 32 bits.
inline constexpr int64_t kMaxPixels = 1 << 30;
inline constexpr int64_t kMaxWeights = 1 << 30;
// The most channels, and the largest stride, dilation or padding.
inline constexpr int kMaxExtent = 1 << 20;

struct Pair {
  int y, x;
};

// [batch, channels, height, width], in any layout. Strides count elements.
struct Images {
  std::byte* data;  // null for a tensor that is absent
  int batch, channels, height, width;
  int64_t batch_stride, channel_stride, row_stride, column_stride;

  HIGHWAY_INLINE int64_t index(int image, int channel, int y, int x) const {
    return image * batch_stride + channel * channel_stride + y * row_stride + x * column_stride;
  }
};

}  // namespace highway_ext
