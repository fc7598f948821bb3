// The fault kernels on the CPU.
#pragma once

#include "conv/faults/args.h"

namespace highway_ext::conv::faults::cpu {

void strike(const StrikeArgs& args);
void replay(const ReplayArgs& args);

}  // namespace highway_ext::conv::faults::cpu
