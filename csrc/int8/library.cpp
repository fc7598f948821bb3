// Registers the int8 convolution operators. Their fake kernels and derivatives are in Python.
#include <torch/library.h>

#include <string>

#include "common/numbered_dtypes.h"
#include "int8/kept_block.h"
#include "int8/ops.h"

namespace highway_ext::int8 {
namespace {

using OptionalTensors = c10::List<OptionalTensor>;
using OptionalDtype = std::optional<at::ScalarType>;
using OptionalString = std::optional<std::string_view>;

// A schema has no argument that is either a number or a tensor. So the scales and zero points come
// as three lists, each in the order of Requantization's fields. The slope and the gain, which only
// a curve has, may follow them.
Requantization gather(const OptionalTensors& tensors, at::ArrayRef<double> numbers,
                      const c10::List<bool>& given, OptionalDtype out_dtype,
                      OptionalString activation, bool residual_last = false) {
  const size_t count = tensors.size();
  TORCH_CHECK_VALUE((count == 8 || count == 10) && numbers.size() == count && given.size() == count,
                    "tensors, numbers and given have ", tensors.size(), ", ", numbers.size(),
                    " and ", given.size(), " entries, but 8 or 10 each are expected");
  const auto at = [&](size_t i) {
    return i < count && given.get(i) ? Value{tensors.get(i), numbers[i]} : Value{};
  };
  return {.input_scale = at(0),
          .weight_scale = at(1),
          .output_scale = at(2),
          .residual_scale = at(3),
          .input_zero_point = at(4),
          .weight_zero_point = at(5),
          .output_zero_point = at(6),
          .residual_zero_point = at(7),
          .out_dtype = out_dtype,
          .activation = activation,
          .negative_slope = at(8),
          .curve_gain = at(9),
          .residual_last = residual_last};
}

at::Tensor conv2d_operator(const std::string& caller, const at::Tensor& input,
                           const at::Tensor& weight, const OptionalTensor& bias,
                           const OptionalTensor& residual, at::IntArrayRef stride, Padding padding,
                           at::IntArrayRef dilation, int64_t groups, const OptionalTensors& tensors,
                           at::ArrayRef<double> numbers, const c10::List<bool>& given,
                           OptionalDtype out_dtype, OptionalString activation) {
  return conv2d(caller.c_str(), input, weight, bias, residual, {stride, dilation, groups}, padding,
                gather(tensors, numbers, given, out_dtype, activation));
}

at::Tensor prepare_operator(const std::string& caller, const at::Tensor& weight,
                            const OptionalTensor& bias, at::IntArrayRef stride,
                            at::IntArrayRef dilation, int64_t groups, at::ScalarType input_dtype,
                            OptionalDtype residual_dtype, const OptionalTensors& tensors,
                            at::ArrayRef<double> numbers, const c10::List<bool>& given,
                            at::ScalarType out_dtype, OptionalString activation,
                            bool residual_last) {
  const Window window{stride, dilation, groups};
  const Requantization requantization =
      gather(tensors, numbers, given, out_dtype, activation, residual_last);
  const OptionalTensor kept =
      KeptBlock::find(weight, bias, window, input_dtype, residual_dtype, requantization);
  return kept ? *kept
              : prepare(caller.c_str(), weight, bias, window, input_dtype, residual_dtype,
                        requantization);
}

int64_t prepared_bytes_operator(const std::string& caller, at::Device device,
                                at::IntArrayRef weight_shape, at::IntArrayRef stride,
                                at::IntArrayRef dilation, int64_t groups, bool curved) {
  return prepared_bytes(caller.c_str(), device, weight_shape, {stride, dilation, groups}, curved);
}

at::Tensor convolve_operator(const std::string& caller, const at::Tensor& input,
                             const at::Tensor& prepared, const OptionalTensor& residual,
                             const OptionalTensor& gain, const OptionalTensor& shift,
                             at::IntArrayRef weight_shape, at::IntArrayRef stride, Padding padding,
                             at::IntArrayRef dilation, int64_t groups, at::ScalarType out_dtype,
                             std::optional<bool> channels_last) {
  return convolve(caller.c_str(), input, prepared, residual, gain, shift, weight_shape,
                  {stride, dilation, groups}, padding, out_dtype, channels_last);
}

// Calls `convolve`. It also takes the tensors that its straight-through derivative needs: the float
// tensor that the input was quantized from, the weight, and the weight's scale. The output's layout
// follows the float tensor's.
at::Tensor straight_through_operator(const at::Tensor& source, const at::Tensor& /*weight*/,
                                     const at::Tensor& /*weight_scale*/, const std::string& caller,
                                     const at::Tensor& input, const at::Tensor& prepared,
                                     const OptionalTensor& residual, const OptionalTensor& gain,
                                     const OptionalTensor& shift, at::IntArrayRef weight_shape,
                                     at::IntArrayRef stride, Padding padding,
                                     at::IntArrayRef dilation, int64_t groups,
                                     at::ScalarType out_dtype, std::optional<bool> channels_last) {
  const bool follows = source.suggest_memory_format() == at::MemoryFormat::ChannelsLast;
  return convolve(caller.c_str(), input, prepared, residual, gain, shift, weight_shape,
                  {stride, dilation, groups}, padding, out_dtype, channels_last.value_or(follows));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(highway_ext, library) {
  const std::string values = "Tensor?[] tensors, float[] numbers, bool[] given, ";
  library.def(("int8_conv2d(str caller, Tensor input, Tensor weight, Tensor? bias, "
               "Tensor? residual, int[] stride, int[]? padding, int[] dilation, int groups, " +
               values + "int? out_dtype, str? activation) -> Tensor")
                  .c_str());
  library.def(("int8_prepare(str caller, Tensor weight, Tensor? bias, int[] stride, "
               "int[] dilation, int groups, int input_dtype, int? residual_dtype, " +
               values + "int out_dtype, str? activation, bool residual_last=False) -> Tensor")
                  .c_str());
  library.def(
      "int8_prepared_bytes(str caller, Device device, int[] weight_shape, int[] stride, "
      "int[] dilation, int groups, bool curved) -> int",
      &prepared_bytes_operator);
  const std::string convolving =
      "str caller, Tensor input, Tensor prepared, Tensor? residual, Tensor? gain, Tensor? shift, "
      "int[] weight_shape, int[] stride, int[]? padding, int[] dilation, int groups, "
      "int out_dtype, bool? channels_last) -> Tensor";
  library.def(("int8_convolve(" + convolving).c_str());
  library.def(
      ("int8_straight_through(Tensor source, Tensor weight, Tensor weight_scale, " + convolving)
          .c_str());
}

// Registered for all devices, so that a wrong or mixed device gets our error, not the dispatcher's.
TORCH_LIBRARY_IMPL(highway_ext, CompositeExplicitAutograd, library) {
  library.impl("int8_conv2d", kWithNumberedDtypes<&conv2d_operator>);
  library.impl("int8_prepare", kWithNumberedDtypes<&prepare_operator>);
  library.impl("int8_convolve", kWithNumberedDtypes<&convolve_operator>);
  library.impl("int8_straight_through", kWithNumberedDtypes<&straight_through_operator>);
}

// These have no derivative: their results never require a gradient.
TORCH_LIBRARY_IMPL(highway_ext, Autograd, library) {
  for (const char* name : {"int8_conv2d", "int8_prepare", "int8_convolve"}) {
    library.impl(name, torch::CppFunction::makeFallthrough());
  }
}

}  // namespace highway_ext::int8
