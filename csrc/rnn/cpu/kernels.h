// The recurrence on the CPU, for float32 and float64 layers with at least one token. Its results
// are the same, bit for bit, on any number of threads.
#pragma once

#include "rnn/args.h"

namespace highway_ext::rnn::cpu {

void recur_forward(const ForwardArgs& args);
void recur_backward(const BackwardArgs& args);

}  // namespace highway_ext::rnn::cpu
