// Lets a test choose the GPU kernel, and ask which one ran. Both are process-wide.
#pragma once

#include <optional>

#include "conv/cuda/plan.h"

namespace highway_ext::conv::cuda {

// Makes every convolution take this kernel, if the kernel can run it.
void force_kernel(std::optional<Kernel> kernel);

// Returns the kernel that the latest convolution took.
std::optional<Kernel> last_kernel();

// Returns the forced kernel if it can run the convolution, and otherwise the fastest.
Kernel choose_kernel(const ConvolveArgs& args);

}  // namespace highway_ext::conv::cuda
