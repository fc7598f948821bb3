// The patch kernels on the CPU.
#pragma once

#include "faults/patches/args.h"

namespace highway_ext::faults::patches::cpu {

void gather(const GatherArgs& args);
void compare(const CompareArgs& args);

}  // namespace highway_ext::faults::patches::cpu
