#include "conv/ops.h"

#include <ATen/DeviceGuard.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_permuted.h>

#include "common/dtypes.h"
#include "conv/args.h"
#include "conv/checks.h"
#include "conv/cpu/convolve.h"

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

// Asking for a mutable pointer would copy a tensor that is shared until it is written.
std::byte* bytes_of(const at::Tensor& tensor) {
  return static_cast<std::byte*>(const_cast<void*>(tensor.const_data_ptr()));
}

Images images_of(const at::Tensor& tensor) {
  const bool batched = tensor.dim() == 4;
  const auto size = [&](int64_t dim) { return static_cast<int>(tensor.size(dim)); };
  return {bytes_of(tensor),  batched ? size(0) : 1,
          size(-3),          size(-2),
          size(-1),          batched ? tensor.stride(0) : tensor.numel(),
          tensor.stride(-3), tensor.stride(-2),
          tensor.stride(-1)};
}

Pair pair_of(at::IntArrayRef values) {
  return {static_cast<int>(values[0]), static_cast<int>(values[1])};
}

void run([[maybe_unused]] at::Device device, const Args& args) {
#ifdef HIGHWAY_EXT_WITH_CUDA
  if (device.is_cuda()) return convolve_on_cuda(args);
#endif
  cpu::convolve(args);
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
  run(input.device(),
      {dtype_of(input), images_of(input), images_of(weight),
       biases.defined() ? bytes_of(biases) : nullptr, images_of(output), static_cast<int>(groups),
       pair_of(geometry.stride), pair_of(geometry.dilation), pair_of(geometry.padding)});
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
