// The fault kernels on a GPU.
#pragma once

#include <cuda_runtime_api.h>

#include "faults/args.h"

namespace highway_ext::faults::cuda {

// Each has at least one thing to do.
void strike(const StrikeArgs& args, cudaStream_t stream);
void replay(const ReplayArgs& args, cudaStream_t stream);

}  // namespace highway_ext::faults::cuda
