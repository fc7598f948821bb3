// The instrumentable convolution, and the gradients of any convolution as plain functions.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>
#include <vector>

#include "fault.h"

namespace highway_ext {

// at::conv2d, in which each output is one chain of fused multiply-adds over input channels, filter
// rows and filter columns. Its bits depend on neither the device, the layout nor the batch.
//   input   [batch, in_channels, height, width], or without the batch
//   weight  [out_channels, in_channels / groups, filter height, filter width]
//   bias    [out_channels]
at::Tensor conv2d(const at::Tensor& input, const at::Tensor& weight,
                  const std::optional<at::Tensor>& bias = {}, at::IntArrayRef stride = 1,
                  at::IntArrayRef padding = 0, at::IntArrayRef dilation = 1, int64_t groups = 1);

// `padding` is "same" or "valid".
at::Tensor conv2d(const at::Tensor& input, const at::Tensor& weight,
                  const std::optional<at::Tensor>& bias, at::IntArrayRef stride,
                  std::string_view padding, at::IntArrayRef dilation = 1, int64_t groups = 1);

// The same two, with faults. Faults in the same value apply in the order given. Gradients pass
// through a corrupted value as if it were clean.
at::Tensor conv2d(const at::Tensor& input, const at::Tensor& weight,
                  const std::optional<at::Tensor>& bias, at::IntArrayRef stride,
                  at::IntArrayRef padding, at::IntArrayRef dilation, int64_t groups,
                  const std::vector<Fault>& faults);

at::Tensor conv2d(const at::Tensor& input, const at::Tensor& weight,
                  const std::optional<at::Tensor>& bias, at::IntArrayRef stride,
                  std::string_view padding, at::IntArrayRef dilation, int64_t groups,
                  const std::vector<Fault>& faults);

// cuDNN's settings for one call. A setting that is absent is taken from at::globalContext().
struct CudnnFlags {
  std::optional<bool> benchmark, deterministic, allow_tf32;
};

// The two gradients of a 1-D, 2-D or 3-D convolution, by ATen's kernels. They may wait for another
// thread's call, so a caller that embeds Python must not hold its lock.
at::Tensor conv_backward_weight(const at::Tensor& input, at::IntArrayRef weight_size,
                                const at::Tensor& grad_output, at::IntArrayRef stride = 1,
                                at::IntArrayRef padding = 0, at::IntArrayRef dilation = 1,
                                int64_t groups = 1, const CudnnFlags& flags = {});

at::Tensor conv_backward_input(at::IntArrayRef input_size, const at::Tensor& weight,
                               const at::Tensor& grad_output, at::IntArrayRef stride = 1,
                               at::IntArrayRef padding = 0, at::IntArrayRef dilation = 1,
                               int64_t groups = 1, const CudnnFlags& flags = {});

// The same two, where `padding` is "same" or "valid".
at::Tensor conv_backward_weight(const at::Tensor& input, at::IntArrayRef weight_size,
                                const at::Tensor& grad_output, at::IntArrayRef stride,
                                std::string_view padding, at::IntArrayRef dilation = 1,
                                int64_t groups = 1, const CudnnFlags& flags = {});

at::Tensor conv_backward_input(at::IntArrayRef input_size, const at::Tensor& weight,
                               const at::Tensor& grad_output, at::IntArrayRef stride,
                               std::string_view padding, at::IntArrayRef dilation = 1,
                               int64_t groups = 1, const CudnnFlags& flags = {});

}  // namespace highway_ext
