// A convolution's two gradients, one at a time, by at::convolution_backward.
#pragma once

#include <ATen/core/Tensor.h>

#include "conv/checks.h"
#include "include/highway_ext/conv.h"

namespace highway_ext::conv {

// Returns the tensor, or a copy if it is not 16-byte aligned. Some of cuDNN's kernels crash on an
// unaligned tensor.
at::Tensor aligned(const at::Tensor& tensor);

// These check their arguments, and are composed of other operators.
at::Tensor backward_weight(const at::Tensor& input, c10::SymIntArrayRef weight_size,
                           const at::Tensor& grad_output, const Options& options,
                           const CudnnFlags& flags);
at::Tensor backward_input(c10::SymIntArrayRef input_size, const at::Tensor& weight,
                          const at::Tensor& grad_output, const Options& options,
                          const CudnnFlags& flags);

// Returns the weight's gradient or the input's, for checked arguments. Only the shape and layout of
// the tensor that is differentiated are read, and not its values.
at::Tensor gradient(bool of_weight, const at::Tensor& grad_output, const at::Tensor& input,
                    const at::Tensor& weight, const Geometry& geometry, const CudnnFlags& flags);

// With cuDNN flags, the gradient is an operator of its own, because a traced
// at::convolution_backward would lose the flags. Its tensors have a batch dimension.
using FlaggedGradient = at::Tensor(bool of_weight, const at::Tensor& grad_output,
                                   const at::Tensor& input, const at::Tensor& weight,
                                   at::IntArrayRef stride, at::IntArrayRef padding,
                                   at::IntArrayRef dilation, int64_t groups,
                                   std::optional<bool> benchmark, std::optional<bool> deterministic,
                                   std::optional<bool> allow_tf32);

FlaggedGradient flagged_gradient;
FlaggedGradient flagged_gradient_meta;
FlaggedGradient dispatch_flagged_gradient;

}  // namespace highway_ext::conv
