// Registers the operators that apply faults. Autograd sees the operators that they are made of.
#include <torch/library.h>

#include "conv/autocast.h"
#include "faults/ops.h"

namespace highway_ext::faults {
namespace {

template <c10::DeviceType kDevice>
at::Tensor autocast_with_faults(std::string_view caller, const at::Tensor& input,
                                const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                                at::IntArrayRef stride, at::OptionalIntArrayRef padding,
                                at::IntArrayRef dilation, int64_t groups, const at::Tensor& table) {
  return conv::with_autocast<kDevice>(input, weight, bias, [&](const auto&... tensors) {
    return conv2d_with_faults(caller, tensors..., stride, padding, dilation, groups, table);
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(highway_ext, library) {
  library.def(
      "conv2d_with_faults(str caller, Tensor input, Tensor weight, Tensor? bias, int[] stride, "
      "int[]? padding, int[] dilation, int groups, Tensor faults) -> Tensor");
  library.def("corrupt(str caller, Tensor tensor, Tensor faults) -> Tensor");
}

TORCH_LIBRARY_IMPL(highway_ext, CompositeImplicitAutograd, library) {
  library.impl("conv2d_with_faults", &conv2d_with_faults);
  library.impl("corrupt", &corrupt);
}

TORCH_LIBRARY_IMPL(highway_ext, AutocastCPU, library) {
  library.impl("conv2d_with_faults", &autocast_with_faults<at::kCPU>);
}

TORCH_LIBRARY_IMPL(highway_ext, Autocast, library) {
  library.impl("conv2d_with_faults", &autocast_with_faults<at::kCUDA>);
}

}  // namespace highway_ext::faults
