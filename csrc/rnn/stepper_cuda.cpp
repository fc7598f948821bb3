#include "rnn/stepper_cuda.h"

#include "common/context_cuda.h"
#include "rnn/cuda/projection.h"

namespace highway_ext::rnn::on_gpu {
namespace {

using cuda::Pass;

bool has_aligned_rows(const Matrix& matrix) {
  const int64_t bytes = (matrix.row_stride | matrix.columns) * size_of(matrix.dtype);
  return (reinterpret_cast<uintptr_t>(matrix.data) | bytes) % 16 == 0;
}

cuda::DirectFactors factors_of(const Matrix& weight, const Matrix& operand) {
  return {weight.data, operand.data, operand.row_stride, static_cast<int>(weight.columns),
          has_aligned_rows(weight) && has_aligned_rows(operand.part(0, weight.columns))};
}

}  // namespace

Matrix Stepper::Buffers::operand_of(int step) const {
  return operands.row_range(step % 2 * sums.rows, sums.rows);
}

Stepper::Stepper(Pass pass, const Layer& layer, const cuda::Plan& plan, Multiplier& multiplier)
    : pass_(pass), layer_(layer), plan_(plan), multiplier_(multiplier), stream_(current_stream()) {}

Stepper::Buffers Stepper::buffers_for(const Layer& layer, Scratch& scratch) const {
  const int64_t batch = layer.batch, padded = layer.padded, all = layer.cell.gates * padded;
  const bool forward = pass_ == Pass::kForward;
  const Matrix operands = forward ? scratch.matrix(2 * batch, padded) : scratch.matrix(batch, all);
  const Matrix sums = scratch.matrix(batch,
                                     is_direct() ? 0
                                     : forward   ? all
                                                 : padded,
                                     scratch.acc_dtype());
  return {operands,
          sums,
          {.carried = scratch.matrix(batch, padded, scratch.acc_dtype()).data,
           .operands = operands.data,
           .stride = batch * padded * size_of(layer.dtype),
           .sums = sums.data}};
}

void Stepper::reserve(Scratch& scratch) {
  if (is_direct() && layer_.steps == 1 && layer_.mask == nullptr) return;
  own_ = buffers_for(layer_, scratch);
  if (layer_.proj_size == 0) return;
  projection_ = buffers_for(projection_of(layer_), scratch);
  unread_ = scratch.matrix(layer_.batch, layer_.hidden).data;
}

Matrix Stepper::recurrent_factor(const Recurrence& recurrence) const {
  return pass_ == Pass::kForward ? recurrence.weight_hh.transposed() : recurrence.weight_hh;
}

Recurrence Stepper::prepare(const Source& weight_hh, const Source& weight_hr,
                            Scratch& scratch) const {
  if (is_direct()) return {.weight_hh = scratch.contiguous(weight_hh)};
  const int64_t h_padded = round_up(weight_hh.sizes[2], kAlignment);
  Recurrence recurrence{scratch.padded(weight_hh, layer_.padded, h_padded),
                        scratch.padded(weight_hr, h_padded, layer_.padded)};
  const int64_t kept = multiplier_.kept_bytes(layer_.batch, recurrent_factor(recurrence));
  if (kept > 0 && layer_.steps > kFewSteps) recurrence.packed = scratch.take(kept);
  return recurrence;
}

auto Stepper::recurrent_product(const Recurrence& recurrence, const Matrix& sums) {
  const Matrix right = recurrent_factor(recurrence);
  if (recurrence.packed != nullptr) multiplier_.keep(right, recurrence.packed);
  return [this, right, sums, kept = recurrence.packed](const Matrix& operand) {
    multiplier_.multiply_kept(operand, right, kept, sums);
  };
}

// That is h_0 itself if it can be, which saves a launch.
Matrix Stepper::first_operand(const ForwardArgs& args) const {
  const Layer& layer = args.layer;
  const Matrix h_0{const_cast<void*>(args.h_0), layer.dtype, layer.batch, layer.hidden,
                   layer.hidden};
  const bool fits = is_direct() || (layer.hidden == layer.padded && has_aligned_rows(h_0));
  if (args.h_0 == nullptr || (fits && layer.mask == nullptr)) return h_0;
  const Buffers& buffers = layer_.proj_size > 0 ? projection_ : own_;
  cuda::forward_step(args, buffers.pointers, -1, stream_);
  return buffers.operand_of(0);
}

void Stepper::recur(const ForwardArgs& args, const Recurrence& recurrence,
                    const InputFactors& input) {
  const auto [own, projection] = share_out(args, unread_);
  const bool has_projection = layer_.proj_size > 0;
  const auto multiply = recurrent_product(recurrence, own_.sums);
  for (int step = 0; step < layer_.steps; ++step) {
    const Matrix operand = step == 0 ? first_operand(has_projection ? projection : own)
                                     : (has_projection ? projection_ : own_).operand_of(step);
    if (is_direct()) {
      const cuda::DirectStep direct{factors_of(input.weight_ih, input.input),
                                    factors_of(recurrence.weight_hh, operand), step};
      cuda::direct_step(own, plan_, own_.pointers, direct, stream_);
      continue;
    }
    cuda::StepBuffers buffers = own_.pointers;
    if (operand.data != nullptr) {
      multiply(operand);
    } else {
      buffers.sums = nullptr;
    }
    cuda::forward_step(own, buffers, step, stream_);
    if (!has_projection) continue;
    multiplier_.multiply(own_.operand_of(step + 1), recurrence.weight_hr.transposed(),
                         projection_.sums, /*adds=*/false);
    cuda::forward_step(projection, projection_.pointers, step, stream_);
  }
}

void Stepper::recur(const BackwardArgs& args, const Recurrence& recurrence) {
  const auto [own, projection] = share_out(args, unread_);
  const bool has_projection = layer_.proj_size > 0;
  const Buffers& first = has_projection ? projection_ : own_;
  const auto multiply = recurrent_product(recurrence, first.sums);
  for (int step = layer_.steps - 1; step >= 0; --step) {
    if (has_projection) {
      cuda::backward_step(projection, projection_.pointers, step, stream_);
      multiplier_.multiply(projection_.operands, recurrence.weight_hr, own_.sums, /*adds=*/false);
    }
    cuda::backward_step(own, own_.pointers, step, stream_);
    if (step == 0 && !args.wants_state) return;
    multiply(own_.operands);
  }
  cuda::backward_step(has_projection ? projection : own, first.pointers, -1, stream_);
}

}  // namespace highway_ext::rnn::on_gpu
