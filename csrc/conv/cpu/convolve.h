// The convolution on the CPU.
#pragma once

#include "conv/args.h"

namespace highway_ext::conv::cpu {

void convolve(const Args& args);

// For tests. Returns whether the processor has that set; a null name brings back the best.
bool force_instruction_set(const char* name);

}  // namespace highway_ext::conv::cpu
