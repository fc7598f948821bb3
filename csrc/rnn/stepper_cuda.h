// The host's side of the two paths that have launches for each step.
#pragma once

#include "rnn/cuda/launchers.h"
#include "rnn/executor.h"
#include "rnn/multiplier_cuda.h"

namespace highway_ext::rnn::on_gpu {

// Its functions mean what those of an Executor do. It uses only the current stream.
class Stepper {
 public:
  Stepper(cuda::Pass pass, const Layer& layer, const cuda::Plan& plan, Multiplier& multiplier);

  void reserve(Scratch& scratch);
  Recurrence prepare(const Source& weight_hh, const Source& weight_hr, Scratch& scratch) const;
  void recur(const ForwardArgs& args, const Recurrence& recurrence, const InputFactors& input);
  void recur(const BackwardArgs& args, const Recurrence& recurrence);

 private:
  // One cell's buffers, and the first two again as cuBLAS takes them.
  struct Buffers {
    Matrix operands, sums;
    cuda::StepBuffers pointers;

    Matrix operand_of(int step) const;
  };

  bool is_direct() const { return plan_.path == cuda::Path::kDirect; }
  Buffers buffers_for(const Layer& layer, Scratch& scratch) const;
  Matrix recurrent_factor(const Recurrence& recurrence) const;
  // Returns a function that multiplies an operand by the recurrent weights, into `sums`.
  auto recurrent_product(const Recurrence& recurrence, const Matrix& sums);
  Matrix first_operand(const ForwardArgs& args) const;

  const cuda::Pass pass_;
  const Layer& layer_;
  const cuda::Plan& plan_;
  Multiplier& multiplier_;
  const cudaStream_t stream_;
  Buffers own_{}, projection_{};
  void* unread_ = nullptr;
};

}  // namespace highway_ext::rnn::on_gpu
