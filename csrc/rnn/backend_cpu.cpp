#include <ATen/ops/mm.h>

#include "rnn/backend.h"
#include "rnn/checks.h"
#include "rnn/cpu/kernels.h"

namespace highway_ext::rnn {
namespace {

class CpuBackend final : public Backend {
 public:
  // Most processors have no 16-bit arithmetic, and ATen's products emulate it slowly.
  at::ScalarType compute_type(at::ScalarType dtype) const override { return wide_type(dtype); }

  at::Tensor checked_lengths(const at::Tensor& lengths, int64_t steps) const override {
    check_length_values(lengths, steps);
    return lengths.to(at::kInt);
  }

  at::Tensor copy_padded(const at::Tensor& source, int64_t rows, int64_t columns,
                         const int32_t* lengths) const override {
    at::Tensor copy = source.new_zeros({source.size(0), rows, columns});
    copy.narrow(1, 0, source.size(1)).narrow(2, 0, source.size(2)).copy_(source);
    for (int64_t row = 0; lengths != nullptr && row < source.size(1); ++row) {
      copy.select(1, row).slice(0, std::max(lengths[row], 0)).zero_();
    }
    return copy;
  }

  void multiply(const at::Tensor& left, const at::Tensor& right,
                const at::Tensor& product) const override {
    at::Tensor out = product;
    at::mm_out(out, left, right);
  }

  void recur_forward(const ForwardArgs& args, const at::Tensor& /*weight_hh*/) const override {
    cpu::recur_forward(args);
  }

  at::Tensor recur_backward(const BackwardArgs& args, const at::Tensor& /*weight_hh*/,
                            const at::Tensor& grad_gates) const override {
    cpu::recur_backward(args);
    return grad_gates;
  }
};

}  // namespace

const Backend& Backend::on_cpu() {
  static const CpuBackend backend;
  return backend;
}

}  // namespace highway_ext::rnn
