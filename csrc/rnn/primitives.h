// The tensor operations that a layer is made of. Each runs on the device of its tensors.
#pragma once

#include <ATen/core/Tensor.h>

#include "rnn/args.h"

namespace highway_ext::rnn {

// Returns the dtype in which a layer with this input is computed and its gates are saved.
at::ScalarType compute_type(const at::Tensor& input);

// Converts contiguous float64 lengths to int32. Each must be a whole number from 0 to `steps`.
at::Tensor checked_lengths(const at::Tensor& lengths, int64_t steps);

// Copies an [a, b, c] tensor into the corner of a contiguous [a, rows, columns] one, and fills the
// rest with zeros. With `lengths`, source[i, j] counts as zero unless i < lengths[j].
at::Tensor copy_padded(const at::Tensor& source, int64_t rows, int64_t columns,
                       const int32_t* lengths);

// Like copy_padded, but returns `source` itself if it already has that layout.
at::Tensor padded(const at::Tensor& source, int64_t rows, int64_t columns);

// Pads a [gates * hidden, any] weight to [gates * padded hidden, columns].
at::Tensor padded_weight(const at::Tensor& weight, int64_t hidden, int64_t columns);

// Computes product = left @ right. The factors are row-major or column-major, and the product is
// row-major.
void multiply(const at::Tensor& left, const at::Tensor& right, const at::Tensor& product);

// Runs the recurrence. `weight_hh` is the tensor that args.layer.weight_hh points into.
void recur_forward(const ForwardArgs& args, const at::Tensor& weight_hh);

// Runs the recurrence in reverse. Returns a matrix whose column sums equal those of `grad_gates`,
// for the biases' gradients. That is `grad_gates` itself, or a matrix with fewer rows.
at::Tensor recur_backward(const BackwardArgs& args, const at::Tensor& weight_hh,
                          const at::Tensor& grad_gates);

// The GPU's versions of the above, which only a CUDA build defines.
namespace on_gpu {

at::Tensor checked_lengths(const at::Tensor& lengths, int64_t steps);
at::Tensor copy_padded(const at::Tensor& source, int64_t rows, int64_t columns,
                       const int32_t* lengths);
void multiply(const at::Tensor& left, const at::Tensor& right, const at::Tensor& product);
void recur_forward(const ForwardArgs& args, const at::Tensor& weight_hh);
at::Tensor recur_backward(const BackwardArgs& args, const at::Tensor& weight_hh,
                          const at::Tensor& grad_gates);

// Returns whether float32 may use TF32. This follows PyTorch's setting for cuDNN's RNNs.
bool allows_tf32();

}  // namespace on_gpu

}  // namespace highway_ext::rnn
