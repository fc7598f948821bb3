// The fault kernels on the CPU.
#pragma once

#include "faults/args.h"

namespace highway_ext::faults::cpu {

void strike(const StrikeArgs& args);
void replay(const ReplayArgs& args);

}  // namespace highway_ext::faults::cpu
