// Global average pooling of images that are too large for one thread to sum.
#pragma once

#include "int8/layers/args.h"

namespace highway_ext::int8::layers::cuda {

bool suits_blocks(const AveragePoolArgs& args);
void average_in_blocks(const AveragePoolArgs& args, const CudaContext& context);

}  // namespace highway_ext::int8::layers::cuda
