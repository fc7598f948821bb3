// Launches the jobs of rnn/staging.h, and fills the persistent kernels' workspaces.
#pragma once

#include <cuda_runtime_api.h>

#include "rnn/cuda/workspace.h"
#include "rnn/staging.h"

namespace highway_ext::rnn::cuda {

// Does all the jobs, in one launch unless they are very many. `dtype` is the layer's.
void stage(const Staging& staging, const WeightJobs& weights, Dtype dtype, cudaStream_t stream);

void drop(const Dropout& job, cudaStream_t stream);

}  // namespace highway_ext::rnn::cuda
