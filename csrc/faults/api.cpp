// Defines the overloads of highway_ext::conv2d that take faults.
#include <ATen/core/dispatch/Dispatcher.h>

#include "conv/checks.h"
#include "faults/ops.h"
#include "faults/table.h"
#include "include/highway_ext/conv.h"

namespace highway_ext {
namespace {

const auto& with_faults() {
  static const auto handle = c10::Dispatcher::singleton()
                                 .findSchemaOrThrow("highway_ext::conv2d_with_faults", "")
                                 .typed<faults::Conv2dWithFaults>();
  return handle;
}

}  // namespace

at::Tensor conv2d(const at::Tensor& input, const at::Tensor& weight,
                  const std::optional<at::Tensor>& bias, at::IntArrayRef stride,
                  at::IntArrayRef padding, at::IntArrayRef dilation, int64_t groups,
                  const std::vector<Fault>& faults) {
  return with_faults().call("conv2d", input, weight, bias, stride, padding, dilation, groups,
                            faults::table_of(faults));
}

at::Tensor conv2d(const at::Tensor& input, const at::Tensor& weight,
                  const std::optional<at::Tensor>& bias, at::IntArrayRef stride,
                  std::string_view padding, at::IntArrayRef dilation, int64_t groups,
                  const std::vector<Fault>& faults) {
  return with_faults().call("conv2d", input, weight, bias, stride,
                            conv::padding_named("conv2d", padding), dilation, groups,
                            faults::table_of(faults));
}

}  // namespace highway_ext
