// Builds the TMA descriptor of a convolution's input.
#pragma once

#include <cuda.h>

#include "int8/cuda/plan.h"

namespace highway_ext::int8::cuda {

// A copy through this map loads one strip, swizzled, with zeros wherever it leaves the images.
CUtensorMap map_strips(const ConvolveArgs& args, const Layout& layout, const HopperPlan& plan);

}  // namespace highway_ext::int8::cuda
