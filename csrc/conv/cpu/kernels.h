// The convolution on the CPU.
#pragma once

#include "conv/args.h"

namespace highway_ext::conv::cpu {

void convolve(const ConvolveArgs& args);

}  // namespace highway_ext::conv::cpu
