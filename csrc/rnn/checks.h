// Argument checks for the LSTM's operators.
#pragma once

#include <ATen/core/Tensor.h>

#include "rnn/ops.h"

namespace highway_ext::rnn {

inline constexpr const char* kCaller = "HighwayLSTM";

// Kernels and cuBLAS count tokens and columns in 32 bits; byte offsets are 64-bit.
inline constexpr int64_t kMaxTokens = INT32_MAX;
inline constexpr int64_t kMaxSize = 1 << 24;

// The sizes of a layer whose arguments agree with each other.
struct Sizes {
  int64_t steps;
  int64_t batch;
  int64_t tokens;
  int64_t features;
  int64_t hidden;
  int64_t padded;
  int64_t gates;
  int64_t projections;
  int64_t saved;
};

// Returns the accumulator type, in which the cell state, the dropout mask and all sums are held.
inline at::ScalarType acc_type(at::ScalarType dtype) {
  return dtype == at::kDouble ? at::kDouble : at::kFloat;
}

// Says where the rows are in the input. `forward` in ops.h describes the fields.
struct Rows {
  const OptionalTensor& lengths;
  const OptionalTensor& starts;
  int64_t longest;
};

// Checks what the forward and the backward operator both take.
Sizes check_layer(const at::Tensor& input, const at::Tensor& weight_ih, const at::Tensor& weight_hh,
                  const Rows& rows, const OptionalTensor& mask, bool highway);

// Checks that `tensor`, if given, has this shape and is on the input's device. Its dtype must be
// the input's unless another is named.
void check_tensor(const char* name, const OptionalTensor& tensor, at::IntArrayRef shape,
                  const at::Tensor& input, std::optional<at::ScalarType> dtype = std::nullopt);

// Checks the dtype and shape of lengths as the user gave them.
void check_lengths(const at::Tensor& lengths, const at::Tensor& input);

// Checks float64 lengths on the host.
void check_length_values(const at::Tensor& lengths, int64_t steps);

}  // namespace highway_ext::rnn
