// The layers between int8 convolutions, on the CPU or the GPU.
//
// Tensors are [batch, channels, height, width], in any layout, and results are channels-last, with
// the pixels of 8-bit ones `padded_channels` apart. An 8-bit value stands for (value - zero_point)
// * scale. Where `dtype` may be a float type, its results are in units of `output_scale` too, and
// `output_zero_point` is 0.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <tuple>

#include "common/tensors.h"

namespace highway_ext::int8::layers {

// ONNX's QuantizeLinear. `scales` is one float32 on x's device, and replaces `scale`.
at::Tensor quantize(const at::Tensor& x, double scale, const std::optional<at::Tensor>& scales,
                    int64_t zero_point, at::ScalarType dtype);

// The same, and a bool for each image that says whether it holds NaN, which no byte can.
std::tuple<at::Tensor, at::Tensor> quantize_finding_nan(const at::Tensor& x, double scale,
                                                        const OptionalTensor& scales,
                                                        int64_t zero_point, at::ScalarType dtype);

// Fills `x[i]` with NaN wherever `found[i]`. `x` may have any number of dimensions.
void restore_nan(const at::Tensor& x, const at::Tensor& found);

// Normalises each pixel of a float tensor over its channels, which are a multiple of 8, and writes
// bytes. The weight and the bias have x's dtype.
at::Tensor layer_norm(const at::Tensor& x, const OptionalTensor& weight, const OptionalTensor& bias,
                      double epsilon, double output_scale, int64_t output_zero_point,
                      at::ScalarType dtype);

// ONNX's DequantizeLinear. The result is contiguous unless `channels_last`.
at::Tensor dequantize(const at::Tensor& x, double scale, int64_t zero_point, at::ScalarType dtype,
                      bool channels_last);

// activation(x * gate + residual), rounded once. `activation` is an Activation. The gate is float,
// with a value for each channel of each image.
at::Tensor requantize(const at::Tensor& x, double scale, int64_t zero_point,
                      const std::optional<at::Tensor>& residual, double residual_scale,
                      int64_t residual_zero_point, int64_t activation, double output_scale,
                      int64_t output_zero_point, at::ScalarType dtype, const OptionalTensor& gate,
                      double negative_slope);

struct BatchNormTensors {
  OptionalTensor mean, variance, weight, bias;
  double epsilon;
};

// Concatenates along the channels, and applies any batch norm, the activation and a channel
// shuffle.
at::Tensor concatenate(at::TensorList tensors, at::ArrayRef<double> scales,
                       at::IntArrayRef zero_points, double output_scale, int64_t output_zero_point,
                       at::ScalarType dtype, int64_t groups, const BatchNormTensors& norm,
                       int64_t activation, double negative_slope);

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

at::Tensor upsample_bilinear(const at::Tensor& x, at::IntArrayRef size,
                             std::optional<at::ArrayRef<double>> scale_factor, bool align_corners);

// Spreads each pixel over a block of `phases` pixels, which take its channels in turn. Then pads
// with `fill`, or crops where a side is negative. `sides` are top, left, bottom and right.
at::Tensor rearrange(const at::Tensor& x, at::IntArrayRef phases, at::IntArrayRef sides,
                     int64_t fill);

}  // namespace highway_ext::int8::layers
