// The recurrence on the CPU, for float32 and float64 layers with at least one token.
#pragma once

#include "lstm/args.h"

namespace highway_ext::lstm::cpu {

void recur_forward(const ForwardArgs& args);
void recur_backward(const BackwardArgs& args);

// The vector instructions that this processor gets, such as "avx2".
const char* instruction_set();

}  // namespace highway_ext::lstm::cpu
