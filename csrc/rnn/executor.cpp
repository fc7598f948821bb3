// The CPU's executor.
#include "rnn/executor.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/mm.h>

#include "common/dispatch.h"

namespace highway_ext::rnn {
namespace {

at::Tensor tensor_of(const Matrix& matrix) {
  return at::from_blob(
      matrix.data, {matrix.rows, matrix.columns}, {matrix.row_stride, matrix.column_stride},
      at::device(at::kCPU).dtype(matrix.dtype == Dtype::kFloat64 ? at::kDouble : at::kFloat));
}

class CpuExecutor final : public Executor {
 public:
  explicit CpuExecutor(const Workload& workload)
      : wavefront_(forced_wavefront(workload.overlapping).value_or(Wavefront{})) {}

  Wavefront wavefront() const override { return wavefront_; }

  Recurrence prepare(const Source& weight_hh, const Source& /*weight_hr*/, Scratch& scratch,
                     Spare /*spare*/) override {
    return {.weight_hh = scratch.contiguous(weight_hh)};
  }

  void stage(const Staging& staging, at::ArrayRef<Recurrence> /*recurrences*/) override {
    for (const Copy& job : staging.copies) cpu::copy(job);
    for (const BiasSums& job : staging.sums) cpu::sum(job);
  }

  void drop(const Dropout& job) override { cpu::drop(job); }

  void multiply(const Matrix& left, const Matrix& right, const Matrix& product,
                bool adds) override {
    at::Tensor out = tensor_of(product);
    adds ? out.addmm_(tensor_of(left), tensor_of(right))
         : at::mm_out(out, tensor_of(left), tensor_of(right));
  }

  void recur(ForwardArgs args, const Recurrence& recurrence,
             const InputFactors& /*input*/) override {
    args.layer.weight_hh = recurrence.weight_hh.data;
    cpu::recur_forward(args);
  }

  void recur(BackwardArgs args, const Recurrence& recurrence,
             const Matrix& /*bias_terms*/) override {
    args.layer.weight_hh = recurrence.weight_hh.data;
    cpu::recur_backward(args);
  }

 private:
  const Wavefront wavefront_;
};

}  // namespace

void execute([[maybe_unused]] at::Device device, const Workload& workload,
             c10::function_ref<void(Executor&)> pass) {
  if constexpr (kWithCuda) {
    if (device.is_cuda()) return on_gpu::execute(workload, pass);
  }
  CpuExecutor executor(workload);
  pass(executor);
}

}  // namespace highway_ext::rnn
