// The operators that apply faults. Gradients pass through a corrupted value as if it were clean.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>

namespace highway_ext::faults {

// table.h describes `faults`. Faults in the same value apply in the order of their rows.
using Conv2dWithFaults = at::Tensor(std::string_view caller, const at::Tensor& input,
                                    const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                                    at::IntArrayRef stride, at::OptionalIntArrayRef padding,
                                    at::IntArrayRef dilation, int64_t groups,
                                    const at::Tensor& faults);

Conv2dWithFaults conv2d_with_faults;

// Returns a corrupted copy of a weight, a bias or a batch of images, which may hold integers.
at::Tensor corrupt(std::string_view caller, const at::Tensor& tensor, const at::Tensor& faults);

}  // namespace highway_ext::faults
