// The few things that a layer does differently on each kind of device.
#pragma once

#include <ATen/core/Tensor.h>

#include "common/backend.h"
#include "common/tensors.h"
#include "rnn/args.h"

namespace highway_ext::rnn {

class Backend {
 public:
  static const Backend& on_cpu();
  static const Backend& on_cuda();

  virtual ~Backend() = default;

  // The dtype in which a layer of this dtype is computed and its gates are saved.
  virtual at::ScalarType compute_type(at::ScalarType dtype) const = 0;

  // Contiguous float64 lengths as int32. Each must be a whole number from 0 to `steps`.
  virtual at::Tensor checked_lengths(const at::Tensor& lengths, int64_t steps) const = 0;

  // Copies an [a, b, c] tensor into the corner of a contiguous [a, rows, columns] one, and fills
  // the rest with zeros. With `lengths`, source[i, j] counts as zero unless i < lengths[j].
  virtual at::Tensor copy_padded(const at::Tensor& source, int64_t rows, int64_t columns,
                                 const int32_t* lengths) const = 0;

  // product = left @ right. Each factor is row-major or column-major; the product is row-major.
  virtual void multiply(const at::Tensor& left, const at::Tensor& right,
                        const at::Tensor& product) const = 0;

  // `weight_hh` is the tensor behind args.layer.weight_hh.
  virtual void recur_forward(const ForwardArgs& args, const at::Tensor& weight_hh) const = 0;

  // Returns a matrix whose column sums are those of `grad_gates`: itself, or one with fewer rows.
  virtual at::Tensor recur_backward(const BackwardArgs& args, const at::Tensor& weight_hh,
                                    const at::Tensor& grad_gates) const = 0;

  // Like copy_padded, but returns `source` itself if it is laid out like that already.
  at::Tensor padded(const at::Tensor& source, int64_t rows, int64_t columns) const {
    const bool ready = source.size(1) == rows && source.size(2) == columns &&
                       source.is_contiguous() && is_aligned(source);
    return ready ? source : copy_padded(source, rows, columns, nullptr);
  }

  // A [blocks * hidden, any] weight as [blocks * padded hidden, columns].
  at::Tensor padded_weight(const at::Tensor& weight, int64_t hidden, int64_t columns) const {
    return padded(weight.unflatten(0, {-1, hidden}), round_up(hidden, kAlignment), columns)
        .flatten(0, 1);
  }
};

}  // namespace highway_ext::rnn
