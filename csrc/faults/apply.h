// Converts checked faults into the kernels' arguments, and runs the kernels.
#pragma once

#include "conv/checks.h"
#include "faults/table.h"

namespace highway_ext::faults {

// The faults are listed in the order in which they apply.
using Faults = std::vector<Checked>;

// The tensor is a weight, a bias or a batch of images, and the faults' sites must match it.
void corrupt_in_place(const at::Tensor& tensor, const Faults& faults);

// Returns a corrupted copy, through which gradients pass unchanged. With no faults, it returns the
// tensor itself.
at::Tensor corrupted(const at::Tensor& tensor, const Faults& faults);

// Recomputes every element of `output` whose chain has a fault in its filter or in its steps.
void replay_in_place(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                     const at::Tensor& output, const conv::Geometry& geometry,
                     const Faults& faults);

}  // namespace highway_ext::faults
