// The operators behind HighwayLSTM, LSTM and GRU, on the CPU or the GPU.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "rnn/stack.h"

namespace highway_ext::rnn {

// Checks `lengths` against a [steps, batch, ...] input, and returns them as int32 on its device.
at::Tensor prepare_lengths(const at::Tensor& lengths, const at::Tensor& input);

// Plans how to lay a PackedSequence's rows one after another, the longest first. Returns an int32
// table on `device` with four parts: each row's length, each row's start, each packed token's new
// position, and the row that owns each position.
at::Tensor plan_joining(const at::Tensor& batch_sizes, at::Device device);

// Runs a stack through the dispatcher, as one autograd node if it needs one. `saved` is undefined.
Results run(const Stack& stack);

// The two passes themselves. Unless `save`, `saved` has no rows.
Results forward(const Stack& stack, bool save);
// Returns the wanted gradients, in order.
std::vector<at::Tensor> backward(const Stack& stack, const Incoming& incoming);

}  // namespace highway_ext::rnn
