// What the convolution kernels of either device are given. Every value here has been checked.
//
// An output is one chain of fused multiply-adds, the same on every device and in every tile:
//   sum = +0
//   for each input channel of the group, each filter row, each filter column, in that order:
//     sum = fma(input, weight, sum)        one step; padding is an input of +0
//   sum = sum + bias                       if there is one
// The sum is float64 for float64 tensors, and otherwise float32, rounded to even once at the end.
// A step's number is its weight's place in a contiguous filter.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/portable.h"

namespace highway_ext::conv {

// Kernels count these in 32 bits: the pixels of a batch, padding included, and the weights.
inline constexpr int64_t kMaxPixels = 1 << 30;
inline constexpr int64_t kMaxWeights = 1 << 30;
// The most channels, and the largest stride, dilation or padding.
inline constexpr int kMaxExtent = 1 << 20;

struct Pair {
  int y, x;
};

// [batch, channels, height, width], in any layout. Strides count elements.
struct Images {
  std::byte* data;
  int batch, channels, height, width;
  int64_t batch_stride, channel_stride, row_stride, column_stride;

  HIGHWAY_INLINE int64_t index(int image, int channel, int y, int x) const {
    return image * batch_stride + channel * channel_stride + y * row_stride + x * column_stride;
  }
};

// No tensor is empty, and all have the one dtype.
struct Args {
  Dtype dtype;
  Images input;
  Images weight;          // [output channels, input channels / groups, height, width]
  const std::byte* bias;  // [output channels], contiguous, or null
  Images output;          // contiguous or channels-last
  int groups;
  Pair stride, dilation;
  Pair padding;  // above and to the left; the output's size implies the rest

  HIGHWAY_INLINE int steps() const { return weight.channels * weight.height * weight.width; }
};

// On the current device and stream. Only a CUDA build has it.
void convolve_on_cuda(const Args& args);

}  // namespace highway_ext::conv
