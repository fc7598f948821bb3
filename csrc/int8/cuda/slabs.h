// Runs a convolution whose tensors the kernels cannot read or write as they lie.
#pragma once

#include <functional>

#include "int8/cuda/launchers.h"

namespace highway_ext::int8::cuda {

// A dimension of size one may have any stride. This gives it the one that channels-last would.
TypedImages with_usual_strides(TypedImages images);

// Whether the input or the output goes through a channels-last copy.
bool needs_copies(const ConvolveArgs& args, const Layout& layout);

// Calls `launch` with each slab, between the kernels that copy it.
void for_each_slab(const ConvolveArgs& args, const Layout& layout, const Context& context,
                   const std::function<void(const ConvolveArgs&)>& launch);

}  // namespace highway_ext::int8::cuda
