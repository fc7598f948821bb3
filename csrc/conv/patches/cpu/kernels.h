// The patch kernels on the CPU.
#pragma once

#include "conv/patches/args.h"

namespace highway_ext::conv::patches::cpu {

void gather(const GatherArgs& args);
void compare(const CompareArgs& args);

}  // namespace highway_ext::conv::patches::cpu
