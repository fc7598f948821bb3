// The widest instruction set that the int8 kernels are compiled for. There are none for AVX-512.
#pragma once

#include "common/cpu/instruction_sets.h"

namespace highway_ext::int8::cpu {

#ifdef __x86_64__
using Widest = Avx2;
#else
using Widest = Baseline;
#endif

}  // namespace highway_ext::int8::cpu
