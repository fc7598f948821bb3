// Argument checks for the recurrent operators.
#pragma once

#include <ATen/core/Tensor.h>

#include "common/checks.h"
#include "common/matrix.h"
#include "rnn/args.h"
#include "rnn/stack.h"

namespace highway_ext::rnn {

inline constexpr const char* kCaller = "HighwayLSTM";

// Kernels and cuBLAS count tokens and columns in 32 bits; byte offsets are 64-bit.
inline constexpr int64_t kMaxTokens = INT32_MAX;
inline constexpr int64_t kMaxSize = 1 << 24;

// The sizes of a stack whose arguments agree with each other.
struct Sizes {
  CellKind cell;
  at::ScalarType dtype;  // of the results
  int64_t steps;
  int64_t batch;
  int64_t tokens;
  int64_t features;  // of the first layer's input
  int64_t hidden;
  int64_t padded;
  int64_t proj_size;  // or zero
  int64_t h_size;     // proj_size, or else hidden
  int64_t h_padded;
  int64_t ways;
  int64_t width;  // of a layer's output
  int64_t layers;
  int64_t directions;
  int64_t dropped;  // the layers whose output has dropout

  int64_t features_of(int64_t layer) const { return layer == 0 ? features : width; }
  int64_t padded_width() const { return round_up(width, kFeatureAlignment); }
  // Returns the columns of the blocks that have input weights.
  Matrix projections_in(const Matrix& blocks) const {
    return blocks.part(cell.first_projection() * padded, cell.projections * padded);
  }
  Matrix last_block_of(const Matrix& gates) const { return gates.part(cell.kept * padded, padded); }
};

// Returns the accumulator type, in which the cell state, the dropout mask and all sums are held.
inline at::ScalarType acc_type(at::ScalarType dtype) {
  return dtype == at::kDouble ? at::kDouble : at::kFloat;
}

// Returns the dtype that a tensor stands for, given autocast's.
inline at::ScalarType counted_as(const at::Tensor& tensor, std::optional<at::ScalarType> autocast) {
  const bool is_cast = autocast && tensor.is_floating_point() && tensor.dtype() != at::kDouble;
  return is_cast ? *autocast : tensor.scalar_type();
}

Sizes check_stack(const Stack& stack);
void check_incoming(const Stack& stack, const Sizes& sizes, const Incoming& incoming,
                    int64_t saved_bytes_per_token);

// Checks the dtype and shape of lengths as the user gave them.
void check_lengths(const at::Tensor& lengths, const at::Tensor& input);

// Checks float64 lengths on the host.
void check_length_values(const at::Tensor& lengths, int64_t steps);

}  // namespace highway_ext::rnn
