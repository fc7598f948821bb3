// The arguments of the convolution kernels, on either device. Every value here has been checked.
//
// An output is one *chain* of fused multiply-adds, the same on every device and in every tile:
//   sum = +0
//   for each input channel of the group, each filter row, each filter column, in that order:
//     sum = fma(input, weight, sum)        one *step*; padding is an input of +0
//   sum = sum + bias                       if there is one
// The sum is float64 for float64 tensors, and otherwise float32. It is rounded to the tensors'
// dtype once, at the end. A step's number is the index of its weight in a contiguous filter.
#pragma once

#include "common/images.h"
#include "common/kernel.h"

namespace highway_ext::conv {

// No tensor is empty, and all have the same dtype.
struct ConvolveArgs {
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
HIGHWAY_DECLARE_KERNEL(convolve, ConvolveArgs);

}  // namespace highway_ext::conv
