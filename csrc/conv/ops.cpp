#include "conv/ops.h"

#include <ATen/DeviceGuard.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_permuted.h>

#include "common/dispatch.h"
#include "conv/tensors.h"

namespace highway_ext::conv {
namespace {

bool is_channels_last(const at::Tensor& tensor) {
  return (tensor.dim() == 4 ? tensor : tensor.unsqueeze(0)).suggest_memory_format() ==
         at::MemoryFormat::ChannelsLast;
}

at::Tensor new_output(const at::Tensor& input, const at::Tensor& weight, const Geometry& geometry) {
  const c10::SymIntArrayRef shape = geometry.output_shape;
  if (!is_channels_last(input) && !is_channels_last(weight)) {
    return at::empty_symint(shape, input.options());
  }
  return geometry.batched ? at::empty_symint(shape, input.options(), at::MemoryFormat::ChannelsLast)
                          : at::empty_permuted_symint(shape, {1, 2, 0}, input.options());
}

}  // namespace

// The dispatcher has already resolved any negative view.
at::Tensor convolve(const at::Tensor& input, const at::Tensor& weight,
                    const std::optional<at::Tensor>& bias, at::IntArrayRef stride,
                    at::OptionalIntArrayRef padding, at::IntArrayRef dilation, int64_t groups) {
  const Checks check("conv2d");
  at::Tensor biases = bias.value_or(at::Tensor());
  const Geometry geometry =
      check.conv2d(input, weight, biases, {stride, padding, dilation, groups});
  check.limits(input, weight, geometry);

  const c10::DeviceGuard device_guard(input.device());
  at::Tensor output = new_output(input, weight, geometry);
  if (output.numel() == 0) return output;

  if (biases.defined()) biases = biases.contiguous();
  run_kernel(input.device(), args_of(input, weight, biases, output, geometry));
  return output;
}

at::Tensor convolve_meta(const at::Tensor& input, const at::Tensor& weight,
                         const std::optional<at::Tensor>& bias, at::IntArrayRef stride,
                         at::OptionalIntArrayRef padding, at::IntArrayRef dilation,
                         int64_t groups) {
  return new_output(input, weight,
                    Checks("conv2d").conv2d(input, weight, bias.value_or(at::Tensor()),
                                            {stride, padding, dilation, groups}));
}

at::Tensor dispatch_conv2d(const at::Tensor& input, const at::Tensor& weight,
                           const std::optional<at::Tensor>& bias, at::IntArrayRef stride,
                           at::OptionalIntArrayRef padding, at::IntArrayRef dilation,
                           int64_t groups) {
  static const auto handle =
      c10::Dispatcher::singleton().findSchemaOrThrow("highway_ext::conv2d", "").typed<Conv2d>();
  return handle.call(input, weight, bias, stride, padding, dilation, groups);
}

}  // namespace highway_ext::conv
