// The public C++ functions.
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
  if (padding == "valid")
    return highway_ext::conv2d(input, weight, bias, stride, at::IntArrayRef({0, 0}), dilation,
                               groups);
  TORCH_CHECK_VALUE(padding == "same", "conv2d: padding is '", padding,
                    "', but 'same' or 'valid' is expected");
  return conv::dispatch_conv2d(input, weight, bias, stride, std::nullopt, dilation, groups);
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

}  // namespace highway_ext
