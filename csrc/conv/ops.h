// The convolution operator's kernels, below autograd and autocast.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace highway_ext::conv {

// `padding` is absent for "same".
using Conv2d = at::Tensor(const at::Tensor& input, const at::Tensor& weight,
                          const std::optional<at::Tensor>& bias, at::IntArrayRef stride,
                          at::OptionalIntArrayRef padding, at::IntArrayRef dilation,
                          int64_t groups);

// Computes the convolution, on the CPU or the GPU.
Conv2d convolve;
// Returns an output with the right shape and layout, and computes nothing.
Conv2d convolve_meta;
// Calls the operator through the dispatcher.
Conv2d dispatch_conv2d;

}  // namespace highway_ext::conv
