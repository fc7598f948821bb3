// The recurrence on the CPU, for float32 and float64 layers with at least one token. Its results
// are the same, bit for bit, on any number of threads.
#pragma once

#include "lstm/args.h"

namespace highway_ext::lstm::cpu {

void recur_forward(const ForwardArgs& args);
void recur_backward(const BackwardArgs& args);

// The vector instructions in use: "avx512", "avx2" or "baseline".
const char* instruction_set();

// For tests: makes every thread use the named instructions, or the best ones again if `name` is
// null. Returns false, and changes nothing, if this processor has none of that name.
bool force_instruction_set(const char* name);

}  // namespace highway_ext::lstm::cpu
