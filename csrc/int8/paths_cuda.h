// Lets a test choose the GPU kernel, and ask which ran. Both are process-wide.
#pragma once

#include <optional>

#include "int8/cuda/kernels.h"

namespace highway_ext::int8 {

// Makes every card act as one of this tier at most. The other two are cuda::Context's.
void force(Tier tier, std::optional<int> columns, bool cramped);

// That of the latest convolution.
std::optional<cuda::Kernel> last_kernel();

}  // namespace highway_ext::int8
