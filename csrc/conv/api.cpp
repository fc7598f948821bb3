// Defines the functions of highway_ext/conv.h, except for the overloads with faults.
#include "conv/gradients.h"
#include "conv/ops.h"
#include "include/highway_ext/conv.h"

namespace highway_ext {

at::Tensor conv2d(const at::Tensor& input, const at::Tensor& weight,
                  const std::optional<at::Tensor>& bias, at::IntArrayRef stride,
                  at::IntArrayRef padding, at::IntArrayRef dilation, int64_t groups) {
  return conv::dispatch_conv2d(input, weight, bias, stride, padding, dilation, groups);
}

at::Tensor conv2d(const at::Tensor& input, const at::Tensor& weight,
                  const std::optional<at::Tensor>& bias, at::IntArrayRef stride,
                  std::string_view padding, at::IntArrayRef dilation, int64_t groups) {
  return conv::dispatch_conv2d(input, weight, bias, stride, conv::padding_named("conv2d", padding),
                               dilation, groups);
}

at::Tensor conv_backward_weight(const at::Tensor& input, at::IntArrayRef weight_size,
                                const at::Tensor& grad_output, at::IntArrayRef stride,
                                at::IntArrayRef padding, at::IntArrayRef dilation, int64_t groups,
                                const CudnnFlags& flags) {
  return conv::backward_weight(input, c10::fromIntArrayRefSlow(weight_size), grad_output,
                               {stride, padding, dilation, groups}, flags);
}

at::Tensor conv_backward_input(at::IntArrayRef input_size, const at::Tensor& weight,
                               const at::Tensor& grad_output, at::IntArrayRef stride,
                               at::IntArrayRef padding, at::IntArrayRef dilation, int64_t groups,
                               const CudnnFlags& flags) {
  return conv::backward_input(c10::fromIntArrayRefSlow(input_size), weight, grad_output,
                              {stride, padding, dilation, groups}, flags);
}

at::Tensor conv_backward_weight(const at::Tensor& input, at::IntArrayRef weight_size,
                                const at::Tensor& grad_output, at::IntArrayRef stride,
                                std::string_view padding, at::IntArrayRef dilation, int64_t groups,
                                const CudnnFlags& flags) {
  return conv::backward_weight(
      input, c10::fromIntArrayRefSlow(weight_size), grad_output,
      {stride, conv::padding_named("conv_backward_weight", padding), dilation, groups}, flags);
}

at::Tensor conv_backward_input(at::IntArrayRef input_size, const at::Tensor& weight,
                               const at::Tensor& grad_output, at::IntArrayRef stride,
                               std::string_view padding, at::IntArrayRef dilation, int64_t groups,
                               const CudnnFlags& flags) {
  return conv::backward_input(
      c10::fromIntArrayRefSlow(input_size), weight, grad_output,
      {stride, conv::padding_named("conv_backward_input", padding), dilation, groups}, flags);
}

}  // namespace highway_ext
