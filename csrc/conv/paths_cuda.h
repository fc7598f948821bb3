// Lets a test choose the GPU kernel, and ask which ran. Both are process-wide.
#pragma once

#include <optional>

#include "conv/cuda/plan.h"

namespace highway_ext::conv {

// Every convolution that this kernel can run takes it.
void force_kernel(std::optional<cuda::Kernel> kernel);

// That of the latest convolution.
std::optional<cuda::Kernel> last_kernel();

}  // namespace highway_ext::conv
