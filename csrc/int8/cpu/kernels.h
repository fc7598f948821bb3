// The CPU's kernels. args.h describes the two steps.
#pragma once

#include "int8/args.h"

namespace highway_ext::int8::cpu {

int64_t prepared_bytes(const Filter& filter);
void prepare(const PrepareArgs& args);
void convolve(const ConvolveArgs& args);

}  // namespace highway_ext::int8::cpu
