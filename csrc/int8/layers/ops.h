// The layers between int8 convolutions, on the CPU or the GPU.
//
// Tensors are [batch, channels, height, width], in any layout, and results are channels-last. An
// 8-bit value stands for (value - zero_point) * scale. Where `dtype` may be a float type, its
// results are in units of `output_scale` too, and `output_zero_point` is 0.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace highway_ext::int8::layers {

// ONNX's QuantizeLinear. `scales` is one float32 on x's device, and replaces `scale`.
at::Tensor quantize(const at::Tensor& x, double scale, const std::optional<at::Tensor>& scales,
                    int64_t zero_point, at::ScalarType dtype);

// ONNX's DequantizeLinear. The result is contiguous unless `channels_last`.
at::Tensor dequantize(const at::Tensor& x, double scale, int64_t zero_point, at::ScalarType dtype,
                      bool channels_last);

// activation(x + residual), rounded once. `activation` is an Activation.
at::Tensor requantize(const at::Tensor& x, double scale, int64_t zero_point,
                      const std::optional<at::Tensor>& residual, double residual_scale,
                      int64_t residual_zero_point, int64_t activation, double output_scale,
                      int64_t output_zero_point, at::ScalarType dtype);

// Concatenates along the channels.
at::Tensor concatenate(at::TensorList tensors, at::ArrayRef<double> scales,
                       at::IntArrayRef zero_points, double output_scale, int64_t output_zero_point,
                       at::ScalarType dtype);

at::Tensor max_pool(const at::Tensor& x, at::IntArrayRef kernel_size, at::IntArrayRef stride,
                    at::IntArrayRef padding, at::IntArrayRef dilation, bool ceil_mode);

at::Tensor average_pool(const at::Tensor& x, double scale, int64_t zero_point,
                        at::IntArrayRef kernel_size, at::IntArrayRef stride,
                        at::IntArrayRef padding, bool ceil_mode, bool count_include_pad,
                        std::optional<int64_t> divisor_override, double output_scale,
                        int64_t output_zero_point, at::ScalarType dtype);

at::Tensor adaptive_average_pool(const at::Tensor& x, double scale, int64_t zero_point,
                                 at::IntArrayRef size, double output_scale,
                                 int64_t output_zero_point, at::ScalarType dtype);

// F.interpolate's "nearest", or with `exact` its "nearest-exact".
at::Tensor upsample(const at::Tensor& x, at::IntArrayRef size,
                    std::optional<at::ArrayRef<double>> scale_factor, bool exact);

}  // namespace highway_ext::int8::layers
