// The CPU's kernels. args.h describes the two steps.
#pragma once

#include "int8/args.h"

namespace highway_ext::int8::cpu {

int64_t prepared_bytes(const Filter& filter);
void prepare(const PrepareArgs& args);
void convolve(const ConvolveArgs& args);

// For tests, and process-wide: keeps to the baseline instruction set, or stops doing so. Returns
// the name of the set that is then in use.
const char* force_baseline(bool forced);

}  // namespace highway_ext::int8::cpu
