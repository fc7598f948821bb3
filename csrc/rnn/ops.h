// The operators behind HighwayLSTM: one direction of one layer, on the CPU or the GPU.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <optional>
#include <tuple>

#include "common/tensors.h"

namespace highway_ext::rnn {

// Checks `lengths` against a [steps, batch, ...] input, and returns them as int32 on its device.
at::Tensor prepare_lengths(const at::Tensor& lengths, const at::Tensor& input);

// Plans how to lay a PackedSequence's rows one after another, the longest first. Returns an int32
// table on `device` with four parts: each row's length, each row's start, each packed token's new
// position, and the row that owns each position.
at::Tensor plan_joining(const at::Tensor& batch_sizes, at::Device device);

// Returns output, h_n, c_n, and the gates and cells for `backward`, which are empty unless `save`.
// With `starts`, the rows are joined: the input is [tokens, 1, features], and each row begins at
// its start and has at most `longest` tokens. No time is then spent on padding.
std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor> forward(
    const at::Tensor& input, const at::Tensor& weight_ih, const at::Tensor& weight_hh,
    const OptionalTensor& bias_ih, const OptionalTensor& bias_hh, const OptionalTensor& h_0,
    const OptionalTensor& c_0, const OptionalTensor& lengths, const OptionalTensor& mask,
    bool highway, bool reverse, bool save, const OptionalTensor& starts = std::nullopt,
    int64_t longest = 0);

// Returns the gradients of input, weight_ih, weight_hh, bias_ih, bias_hh, h_0 and c_0. `wanted` has
// a flag for each of the first three, and one for both biases. An unwanted gradient is empty.
std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor>
backward(const OptionalTensor& grad_output, const OptionalTensor& grad_h_n,
         const OptionalTensor& grad_c_n, const at::Tensor& input, const at::Tensor& weight_ih,
         const at::Tensor& weight_hh, const OptionalTensor& lengths, const OptionalTensor& mask,
         const at::Tensor& output, const at::Tensor& gates, const at::Tensor& cells, bool highway,
         bool reverse, std::array<bool, 4> wanted, const OptionalTensor& starts, int64_t longest);

}  // namespace highway_ext::rnn
