// Convolutions of 8-bit integers. They refuse a tensor that autograd would have to track.
//
// The input is [batch, channels, height, width] or [channels, height, width], and the weight is
// [out_channels, channels / groups, kernel height, kernel width]; each is int8 or uint8. The result
// is channels-last if the input is. Among the options, an undefined tensor is an absent one.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/arg.h>
#include <torch/expanding_array.h>

#include <initializer_list>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

namespace highway_ext {

// A scale or a zero point: a number, or a tensor of one element. The weight's may also be a tensor
// with one element for each output channel.
struct NumberOrTensor {
  NumberOrTensor(double number) : value(number) {}
  NumberOrTensor(at::Tensor tensor) : value(std::move(tensor)) {}

  std::variant<double, at::Tensor> value;
};

// A number, {height, width}, {top, left, bottom, right}, "same" or "valid".
struct Int8Padding {
  Int8Padding(int64_t all) : value(std::vector<int64_t>{all}) {}
  Int8Padding(int all) : Int8Padding(int64_t{all}) {}  // Or else 0 could be a null name.
  Int8Padding(std::initializer_list<int64_t> sides) : value(std::vector<int64_t>(sides)) {}
  Int8Padding(at::IntArrayRef sides) : value(sides.vec()) {}
  Int8Padding(const char* name) : value(std::string(name)) {}

  std::variant<std::vector<int64_t>, std::string> value;
};

struct Int8Conv2dOptions {
  TORCH_ARG(at::Tensor, bias);  // [out_channels], int32
  TORCH_ARG(torch::ExpandingArray<2>, stride) = 1;
  TORCH_ARG(Int8Padding, padding) = 0;
  TORCH_ARG(torch::ExpandingArray<2>, dilation) = 1;
  TORCH_ARG(int64_t, groups) = 1;
  TORCH_ARG(NumberOrTensor, input_zero_point) = 0;
  TORCH_ARG(NumberOrTensor, weight_zero_point) = 0;
};

// The convolution of the integers less their zero points, exactly, in int32: ONNX's ConvInteger.
// A bias that takes a result out of int32 is an error, which on a GPU is an assertion there.
at::Tensor int8_conv2d(const at::Tensor& input, const at::Tensor& weight,
                       const Int8Conv2dOptions& options = {});

struct QuantizedConv2dOptions {
  QuantizedConv2dOptions(NumberOrTensor input_scale, NumberOrTensor weight_scale)
      : input_scale_(std::move(input_scale)), weight_scale_(std::move(weight_scale)) {}

  TORCH_ARG(at::Tensor, bias);  // [out_channels], int32, in units of input_scale * weight_scale
  TORCH_ARG(torch::ExpandingArray<2>, stride) = 1;
  TORCH_ARG(Int8Padding, padding) = 0;
  TORCH_ARG(torch::ExpandingArray<2>, dilation) = 1;
  TORCH_ARG(int64_t, groups) = 1;
  TORCH_ARG(NumberOrTensor, input_scale);
  TORCH_ARG(NumberOrTensor, weight_scale);
  TORCH_ARG(NumberOrTensor, output_scale) = at::Tensor();  // for an 8-bit output alone
  TORCH_ARG(NumberOrTensor, input_zero_point) = 0;
  TORCH_ARG(NumberOrTensor, weight_zero_point) = 0;
  TORCH_ARG(NumberOrTensor, output_zero_point) = 0;
  // By default float32 without `output_scale`. With it, the dtype of `output_zero_point` if that
  // has 8 bits, and otherwise the input's.
  TORCH_ARG(std::optional<at::ScalarType>, out_dtype);
  // "relu", "relu6", "leaky_relu", "prelu", "hardsigmoid", "hardswish", "sigmoid", "tanh", "silu",
  // "mish", "gelu" or "gelu_tanh"
  TORCH_ARG(std::optional<std::string>, activation);
  // One, or one for each output channel. "prelu" needs it, and "leaky_relu" has 0.01 without it.
  TORCH_ARG(NumberOrTensor, negative_slope) = at::Tensor();
  TORCH_ARG(at::Tensor, residual);  // shaped like the output, and added before the activation
  TORCH_ARG(NumberOrTensor, residual_scale) = at::Tensor();  // for an 8-bit residual alone
  TORCH_ARG(NumberOrTensor, residual_zero_point) = 0;
};

// int8_conv2d, then a residual, an activation and requantization: ONNX's QLinearConv.
at::Tensor quantized_conv2d(const at::Tensor& input, const at::Tensor& weight,
                            const QuantizedConv2dOptions& options);

}  // namespace highway_ext
