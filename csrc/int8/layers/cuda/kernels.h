// The GPU's entry point for the layers between convolutions.
#pragma once

#include <cuda_runtime_api.h>

#include "int8/layers/args.h"

namespace highway_ext::int8::layers::cuda {

void run(const Layer& layer, cudaStream_t stream);

}  // namespace highway_ext::int8::layers::cuda
