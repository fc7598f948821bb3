#include <c10/cuda/CUDAStream.h>

#include "int8/layers/backend.h"
#include "int8/layers/cuda/kernel.h"

namespace highway_ext::int8::layers {

void run_on_cuda(const Layer& layer) { cuda::run(layer, c10::cuda::getCurrentCUDAStream()); }

}  // namespace highway_ext::int8::layers
