// Matching with a source, or with a strength for each row, where no kernel does it: on a GPU.
//
// It is made of the other kernels and PyTorch's operators, and never waits for the device. Each
// operator rounds once, in the order in which the CPU's kernels do, so the bits are theirs.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <optional>

#include "histogram/layout.h"
#include "histogram/references.h"

namespace highway_ext::histogram {

struct Composition {
  const SampleDims& dims;
  at::Tensor x;
  OptionalTensor mask;
  std::optional<Prepared> source;  // on the device of x
  OptionalTensor strengths;        // double, in the rows' shape, on the device of x

  // `args` is complete, and describes `reference` and all the rows. `match` runs the kernel that
  // ranks the input by itself.
  void run(const MatchArgs& args, const Prepared& reference,
           const std::function<void(const MatchArgs&)>& match) const;
};

// For tests: whether the CPU goes this way too.
void force_composition(bool forced);
bool is_composition_forced();

}  // namespace highway_ext::histogram
