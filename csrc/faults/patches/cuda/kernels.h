// The patch kernels on a GPU.
#pragma once

#include <cuda_runtime_api.h>

#include "faults/patches/args.h"

namespace highway_ext::faults::patches::cuda {

// Each has at least one pixel and one channel to do.
void gather(const GatherArgs& args, cudaStream_t stream);
void compare(const CompareArgs& args, cudaStream_t stream);

}  // namespace highway_ext::faults::patches::cuda
