// The GPU's side of primitives.h: it allocates workspaces, calls cuBLAS and launches the kernels.
#include <ATen/Context.h>

#include <array>

#include "common/blas_cuda.h"
#include "common/context_cuda.h"
#include "rnn/checks.h"
#include "rnn/cuda/launchers.h"
#include "rnn/cuda/paths.h"
#include "rnn/primitives.h"

namespace highway_ext::rnn::on_gpu {
namespace {

using cuda::Pass;
using cuda::Path;

at::Tensor scratch(const at::Tensor& like, size_t bytes) {
  return like.new_empty({static_cast<int64_t>(bytes)}, at::kByte);
}

// Returns false if the layer is to go stepwise.
template <typename LaunchKernel>
bool run_persistent(Pass pass, const Layer& layer, const at::Tensor& like, LaunchKernel launch) {
  const std::optional<cuda::Plan> chosen = cuda::choose_plan(pass, layer, allows_tf32());
  TORCH_CHECK_NOT_IMPLEMENTED(chosen, "HighwayLSTM: the forced path cannot run hidden size ",
                              layer.hidden, " in this dtype on this card");
  const cuda::Plan& plan = *chosen;
  if (plan.path == Path::kStepwise) return false;
  const at::Tensor memory = scratch(like, cuda::workspace_bytes(layer, plan));
  try {
    launch(plan, cuda::prepare_workspace(pass, layer, plan, memory.data_ptr(), current_stream()));
  } catch (const OutOfResources&) {
    TORCH_WARN_ONCE("HighwayLSTM: this CUDA context has no room for a persistent kernel of ",
                    plan.replicas * plan.blocks,
                    " blocks, so such layers take the slower stepwise path");
    return false;
  }
  return true;
}

// Runs the stepwise path: `launch_step` makes an operand, and cuBLAS multiplies it by `weight`.
template <typename Args, typename LaunchStep>
void run_stepwise(const Args& args, const at::Tensor& weight, LaunchStep launch_step) {
  const Layer& layer = args.layer;
  const at::Tensor state = scratch(weight, cuda::state_bytes(layer));
  const at::Tensor operand = weight.new_empty({layer.batch, weight.size(0)});
  const at::Tensor sums =
      weight.new_empty({layer.batch, weight.size(1)}, acc_type(weight.scalar_type()));
  const cuda::StepBuffers buffers{state.data_ptr(), operand.data_ptr(), sums.data_ptr()};
  const Blas blas(allows_tf32());
  launch_step(args, buffers, 0, current_stream());
  for (int step = 0; step < layer.steps; ++step) {
    blas.multiply(operand, weight, sums);
    launch_step(args, buffers, step + 1, current_stream());
  }
}

}  // namespace

bool allows_tf32() { return at::globalContext().allowTF32CuDNN(at::Float32Op::RNN); }

at::Tensor checked_lengths(const at::Tensor& lengths, int64_t steps) {
  at::Tensor narrowed = lengths.new_empty(lengths.sizes(), at::kInt);
  cuda::narrow_lengths(
      {lengths.const_data_ptr<double>(), narrowed.data_ptr<int32_t>(), lengths.numel(), steps},
      current_stream());
  return narrowed;
}

at::Tensor copy_padded(const at::Tensor& source, int64_t rows, int64_t columns,
                       const int32_t* lengths) {
  at::Tensor copy = source.new_empty({source.size(0), rows, columns});
  cuda::copy_padded({.dtype = dtype_of(source),
                     .source = source.const_data_ptr(),
                     .copy = copy.data_ptr(),
                     .lengths = lengths,
                     .steps = source.size(0),
                     .step_stride = source.stride(0),
                     .row_stride = source.stride(1),
                     .column_stride = source.stride(2),
                     .source_rows = source.size(1),
                     .source_columns = source.size(2),
                     .rows = rows,
                     .columns = columns},
                    current_stream());
  return copy;
}

void multiply(const at::Tensor& left, const at::Tensor& right, const at::Tensor& product) {
  Blas(allows_tf32()).multiply(left, right, product);
}

void recur_forward(const ForwardArgs& args, const at::Tensor& weight_hh) {
  const Layer& layer = args.layer;
  const auto launch = [&](const cuda::Plan& plan, const cuda::Workspace& workspace) {
    constexpr std::array kKernels{cuda::cluster_forward, cuda::grid_forward, cuda::bulk_forward};
    kKernels.at(static_cast<int>(plan.path))(args, plan, workspace, current_stream());
  };
  if (run_persistent(Pass::kForward, layer, weight_hh, launch)) return;
  run_stepwise(args, padded_weight(weight_hh, layer.hidden, layer.padded).t(), cuda::forward_step);
}

at::Tensor recur_backward(const BackwardArgs& args, const at::Tensor& weight_hh,
                          const at::Tensor& grad_gates) {
  const Layer& layer = args.layer;
  at::Tensor bias_terms;
  const auto launch = [&](const cuda::Plan& plan, const cuda::Workspace& workspace) {
    constexpr std::array kKernels{cuda::cluster_backward, cuda::grid_backward, cuda::bulk_backward};
    bias_terms = grad_gates.new_empty({cuda::bias_term_rows(plan), grad_gates.size(1)}, at::kFloat);
    kKernels.at(static_cast<int>(plan.path))(args, plan, workspace, bias_terms.data_ptr<float>(),
                                             current_stream());
  };
  if (run_persistent(Pass::kBackward, layer, weight_hh, launch)) return bias_terms;
  run_stepwise(args, padded_weight(weight_hh, layer.hidden, layer.padded), cuda::backward_step);
  return grad_gates;
}

}  // namespace highway_ext::rnn::on_gpu
