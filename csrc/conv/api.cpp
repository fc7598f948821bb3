// The public C++ functions.
#include <ATen/core/dispatch/Dispatcher.h>

#include "common/checks.h"
#include "conv/faults/ops.h"
#include "conv/faults/table.h"
#include "conv/gradients.h"
#include "conv/ops.h"
#include "include/highway_ext/conv.h"

namespace highway_ext {
namespace {

at::OptionalIntArrayRef padding_named(const char* caller, std::string_view name) {
  static constexpr int64_t kNone[]{0};
  const bool same = checked_choice(caller, "padding", name, {"same", "valid"}) == "same";
  return same ? at::OptionalIntArrayRef() : at::IntArrayRef(kNone);
}

const auto& with_faults() {
  static const auto handle = c10::Dispatcher::singleton()
                                 .findSchemaOrThrow("highway_ext::conv2d_with_faults", "")
                                 .typed<conv::faults::Conv2dWithFaults>();
  return handle;
}

}  // namespace

at::Tensor conv2d(const at::Tensor& input, const at::Tensor& weight,
                  const std::optional<at::Tensor>& bias, at::IntArrayRef stride,
                  at::IntArrayRef padding, at::IntArrayRef dilation, int64_t groups) {
  return conv::dispatch_conv2d(input, weight, bias, stride, padding, dilation, groups);
}

at::Tensor conv2d(const at::Tensor& input, const at::Tensor& weight,
                  const std::optional<at::Tensor>& bias, at::IntArrayRef stride,
                  std::string_view padding, at::IntArrayRef dilation, int64_t groups) {
  return conv::dispatch_conv2d(input, weight, bias, stride, padding_named("conv2d", padding),
                               dilation, groups);
}

at::Tensor conv2d(const at::Tensor& input, const at::Tensor& weight,
                  const std::optional<at::Tensor>& bias, at::IntArrayRef stride,
                  at::IntArrayRef padding, at::IntArrayRef dilation, int64_t groups,
                  const std::vector<Fault>& faults) {
  return with_faults().call("conv2d", input, weight, bias, stride, padding, dilation, groups,
                            conv::faults::table_of(faults));
}

at::Tensor conv2d(const at::Tensor& input, const at::Tensor& weight,
                  const std::optional<at::Tensor>& bias, at::IntArrayRef stride,
                  std::string_view padding, at::IntArrayRef dilation, int64_t groups,
                  const std::vector<Fault>& faults) {
  return with_faults().call("conv2d", input, weight, bias, stride, padding_named("conv2d", padding),
                            dilation, groups, conv::faults::table_of(faults));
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
      {stride, padding_named("conv_backward_weight", padding), dilation, groups}, flags);
}

at::Tensor conv_backward_input(at::IntArrayRef input_size, const at::Tensor& weight,
                               const at::Tensor& grad_output, at::IntArrayRef stride,
                               std::string_view padding, at::IntArrayRef dilation, int64_t groups,
                               const CudnnFlags& flags) {
  return conv::backward_input(
      c10::fromIntArrayRefSlow(input_size), weight, grad_output,
      {stride, padding_named("conv_backward_input", padding), dilation, groups}, flags);
}

}  // namespace highway_ext
