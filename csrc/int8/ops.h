// The int8 convolution operators, on the CPU or the GPU. Errors start with `caller`.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>

#include "common/tensors.h"

namespace highway_ext::int8 {

// A scale or a zero point: `tensor` if there is one, otherwise `number`, otherwise absent. A tensor
// is on the CPU, where it is checked, or on the weight's GPU.
struct Value {
  OptionalTensor tensor;
  std::optional<double> number;

  bool given() const { return tensor || number; }
};

// How sums become outputs. Only the weight's values, the slope and the gain may be one for each
// output channel.
struct Requantization {
  Value input_scale, weight_scale, output_scale, residual_scale;
  Value input_zero_point, weight_zero_point, output_zero_point, residual_zero_point;
  std::optional<at::ScalarType> out_dtype;     // absent for the int32 sums, which take no scale
  std::optional<std::string_view> activation;  // one of kActivationNames
  Value negative_slope;                        // 0.01 by default for "leaky_relu"
  Value curve_gain;                            // only for a curve, whose result it multiplies
  bool residual_last = false;
};

// Pairs are (y, x).
struct Window {
  at::IntArrayRef stride, dilation;
  int64_t groups;
};

// (top, left, bottom, right), or absent for F.conv2d's "same".
using Padding = at::OptionalIntArrayRef;

// Prepares the weight and applies it. The output is channels-last if the input is.
at::Tensor conv2d(const char* caller, const at::Tensor& input, const at::Tensor& weight,
                  const OptionalTensor& bias, const OptionalTensor& residual, const Window& window,
                  Padding padding, const Requantization& requantization);

// Returns the block of bytes that `convolve` applies. The weight must be symmetric (see args.h).
at::Tensor prepare(const char* caller, const at::Tensor& weight, const OptionalTensor& bias,
                   const Window& window, at::ScalarType input_dtype,
                   std::optional<at::ScalarType> residual_dtype,
                   const Requantization& requantization);

// Returns the size of that block, which is larger if it is for a curve.
int64_t prepared_bytes(const char* caller, at::Device device, at::IntArrayRef weight_shape,
                       const Window& window, bool curved);

// The dtypes must be those that the block was prepared for, except that one float type may stand
// for another. args.h describes `gain` and `shift`. Without `channels_last`, the input decides.
// With it, the pixels of an 8-bit output are `padded_channels` apart.
at::Tensor convolve(const char* caller, const at::Tensor& input, const at::Tensor& prepared,
                    const OptionalTensor& residual, const OptionalTensor& gain,
                    const OptionalTensor& shift, at::IntArrayRef weight_shape, const Window& window,
                    Padding padding, at::ScalarType out_dtype, std::optional<bool> channels_last);

}  // namespace highway_ext::int8
