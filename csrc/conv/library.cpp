// Registers the convolution's operators. Their derivatives are in autograd.cpp.
#include <torch/library.h>

#include <string>

#include "conv/autocast.h"
#include "conv/gradients.h"
#include "conv/ops.h"

namespace highway_ext::conv {
namespace {

using Flag = std::optional<bool>;

template <c10::DeviceType kDevice>
at::Tensor autocast_conv2d(const at::Tensor& input, const at::Tensor& weight,
                           const std::optional<at::Tensor>& bias, at::IntArrayRef stride,
                           at::OptionalIntArrayRef padding, at::IntArrayRef dilation,
                           int64_t groups) {
  return with_autocast<kDevice>(input, weight, bias, [&](const auto&... tensors) {
    return dispatch_conv2d(tensors..., stride, padding, dilation, groups);
  });
}

at::Tensor backward_weight_operator(const at::Tensor& input, c10::SymIntArrayRef weight_size,
                                    const at::Tensor& grad_output, at::IntArrayRef stride,
                                    at::OptionalIntArrayRef padding, at::IntArrayRef dilation,
                                    int64_t groups, Flag benchmark, Flag deterministic,
                                    Flag allow_tf32) {
  return backward_weight(input, weight_size, grad_output, {stride, padding, dilation, groups},
                         {benchmark, deterministic, allow_tf32});
}

at::Tensor backward_input_operator(c10::SymIntArrayRef input_size, const at::Tensor& weight,
                                   const at::Tensor& grad_output, at::IntArrayRef stride,
                                   at::OptionalIntArrayRef padding, at::IntArrayRef dilation,
                                   int64_t groups, Flag benchmark, Flag deterministic,
                                   Flag allow_tf32) {
  return backward_input(input_size, weight, grad_output, {stride, padding, dilation, groups},
                        {benchmark, deterministic, allow_tf32});
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(highway_ext, library) {
  library.def(
      "conv2d(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[]? padding, "
      "int[] dilation, int groups) -> Tensor",
      {at::Tag::pt2_compliant_tag});
  const auto define_gradient = [&](const std::string& start) {
    library.def((start + ", int[] dilation, int groups, bool? benchmark, bool? deterministic, "
                         "bool? allow_tf32) -> Tensor")
                    .c_str(),
                {at::Tag::pt2_compliant_tag});
  };
  define_gradient(
      "conv_backward_weight(Tensor input, SymInt[] weight_size, Tensor grad_output, int[] stride, "
      "int[]? padding");
  define_gradient(
      "conv_backward_input(SymInt[] input_size, Tensor weight, Tensor grad_output, int[] stride, "
      "int[]? padding");
  define_gradient(
      "conv_flagged_gradient(bool of_weight, Tensor grad_output, Tensor input, Tensor weight, "
      "int[] stride, int[] padding");
}

// Registered for all devices, so that a wrong or mixed device gets our error, not the dispatcher's.
TORCH_LIBRARY_IMPL(highway_ext, CompositeExplicitAutograd, library) {
  library.impl("conv2d", &convolve);
  library.impl("conv_flagged_gradient", &flagged_gradient);
}

TORCH_LIBRARY_IMPL(highway_ext, CompositeImplicitAutograd, library) {
  library.impl("conv_backward_weight", &backward_weight_operator);
  library.impl("conv_backward_input", &backward_input_operator);
}

TORCH_LIBRARY_IMPL(highway_ext, Meta, library) {
  library.impl("conv2d", &convolve_meta);
  library.impl("conv_flagged_gradient", &flagged_gradient_meta);
}

TORCH_LIBRARY_IMPL(highway_ext, AutocastCPU, library) {
  library.impl("conv2d", &autocast_conv2d<at::kCPU>);
}

TORCH_LIBRARY_IMPL(highway_ext, Autocast, library) {
  library.impl("conv2d", &autocast_conv2d<at::kCUDA>);
}

}  // namespace highway_ext::conv
