// Brings checked faults into the kernels' form, and runs the kernels.
#pragma once

#include "conv/checks.h"
#include "faults/table.h"

namespace highway_ext::faults {

struct Checked {
  Row row;
  Strike effect;
};

// In the order in which they apply.
using Faults = std::vector<Checked>;

// The faults are in a weight, in a bias, or in a batch of images, as the tensor is.
void strike_in_place(const at::Tensor& tensor, const Faults& faults);

// A copy, through which gradients pass unchanged. With no faults, the tensor itself.
at::Tensor struck(const at::Tensor& tensor, const Faults& faults);

// Runs again every chain of `output` that has a fault in its filter or in its steps.
void replay_in_place(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                     const at::Tensor& output, const conv::Geometry& geometry,
                     const Faults& faults);

}  // namespace highway_ext::faults
