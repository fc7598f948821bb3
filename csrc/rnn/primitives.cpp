#include "rnn/primitives.h"

#include <ATen/ops/mm.h>

#include "common/dispatch.h"
#include "common/tensors.h"
#include "rnn/checks.h"

namespace highway_ext::rnn {

// Most CPUs have no 16-bit arithmetic, and ATen's products emulate it slowly.
at::ScalarType compute_type(const at::Tensor& input) {
  return input.is_cuda() ? input.scalar_type() : acc_type(input.scalar_type());
}

at::Tensor checked_lengths(const at::Tensor& lengths, int64_t steps) {
  if constexpr (kWithCuda) {
    if (lengths.is_cuda()) return on_gpu::checked_lengths(lengths, steps);
  }
  check_length_values(lengths, steps);
  return lengths.to(at::kInt);
}

at::Tensor copy_padded(const at::Tensor& source, int64_t rows, int64_t columns,
                       const int32_t* lengths) {
  if constexpr (kWithCuda) {
    if (source.is_cuda()) return on_gpu::copy_padded(source, rows, columns, lengths);
  }
  at::Tensor copy = source.new_zeros({source.size(0), rows, columns});
  copy.narrow(1, 0, source.size(1)).narrow(2, 0, source.size(2)).copy_(source);
  for (int64_t row = 0; lengths != nullptr && row < source.size(1); ++row) {
    copy.select(1, row).slice(0, std::max(lengths[row], 0)).zero_();
  }
  return copy;
}

at::Tensor padded(const at::Tensor& source, int64_t rows, int64_t columns) {
  const bool ready = source.size(1) == rows && source.size(2) == columns &&
                     source.is_contiguous() && is_aligned(source);
  return ready ? source : copy_padded(source, rows, columns, nullptr);
}

at::Tensor padded_weight(const at::Tensor& weight, int64_t hidden, int64_t columns) {
  return padded(weight.unflatten(0, {-1, hidden}), round_up(hidden, kAlignment), columns)
      .flatten(0, 1);
}

void multiply(const at::Tensor& left, const at::Tensor& right, const at::Tensor& product) {
  if constexpr (kWithCuda) {
    if (product.is_cuda()) return on_gpu::multiply(left, right, product);
  }
  at::Tensor out = product;
  at::mm_out(out, left, right);
}

void recur_forward(const ForwardArgs& args, const at::Tensor& weight_hh) {
  if constexpr (kWithCuda) {
    if (weight_hh.is_cuda()) return on_gpu::recur_forward(args, weight_hh);
  }
  cpu::recur_forward(args);
}

at::Tensor recur_backward(const BackwardArgs& args, const at::Tensor& weight_hh,
                          const at::Tensor& grad_gates) {
  if constexpr (kWithCuda) {
    if (weight_hh.is_cuda()) return on_gpu::recur_backward(args, weight_hh, grad_gates);
  }
  cpu::recur_backward(args);
  return grad_gates;
}

}  // namespace highway_ext::rnn
