// A small layer's loss waits for the host, and at::mse_loss costs it five launches and two
// temporaries. Whatever the kernels here cannot serve, such as a second derivative, still goes
// there.
#include "histogram/distance.h"

#include <ATen/DeviceGuard.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/TracerMode.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/mse_loss.h>
#include <ATen/ops/mse_loss_backward.h>
#include <torch/csrc/autograd/custom_function.h>

#include "common/dispatch.h"
#include "histogram/args.h"

namespace highway_ext::histogram {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Whether a kernel may read the tensor's memory without PyTorch knowing.
bool is_plain_float(const at::Tensor& tensor) {
  return kWithCuda && tensor.is_cuda() && tensor.scalar_type() == at::kFloat &&
         !at::isTensorSubclassLike(tensor) && !at::tracer::impl::is_dispatch_enabled() &&
         !tensor.is_neg() && !tensor._is_zerotensor() && !tensor._fw_grad(/*level=*/0).defined();
}

bool suit_kernels(const at::Tensor& x, const at::Tensor& target) {
  return is_plain_float(x) && is_plain_float(target) && x.device() == target.device() &&
         x.numel() > 0 && x.sizes() == target.sizes() && x.strides() == target.strides() &&
         x.is_non_overlapping_and_dense() && !target.requires_grad();
}

// Without `grad` it stores the distance, and with it the gradient.
void run_distance([[maybe_unused]] const at::Tensor& x, [[maybe_unused]] const at::Tensor& target,
                  [[maybe_unused]] const float* grad, [[maybe_unused]] const at::Tensor& result) {
#ifdef HIGHWAY_EXT_WITH_CUDA
  const c10::DeviceGuard device_guard(x.device());
  cuda::distance({x.const_data_ptr<float>(), target.const_data_ptr<float>(), x.numel(), grad,
                  result.data_ptr<float>()},
                 current_cuda_context());
#endif
}

struct MeanSquaredDistance : torch::autograd::Function<MeanSquaredDistance> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x,
                            const at::Tensor& target) {
    context->save_for_backward({x, target});
    at::Tensor distance = x.new_empty({});
    run_distance(x, target, /*grad=*/nullptr, distance);
    return distance;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const at::Tensor &x = saved[0], &target = saved[1], &grad = grads[0];
    if (at::GradMode::is_enabled() || !is_plain_float(grad) || grad.device() != x.device() ||
        !suit_kernels(x, target)) {
      return {at::mse_loss_backward(grad, x, target, at::Reduction::Mean), at::Tensor()};
    }
    at::Tensor gradient = at::empty_like(x);
    run_distance(x, target, grad.const_data_ptr<float>(), gradient);
    return {gradient, at::Tensor()};
  }
};

}  // namespace

at::Tensor mean_squared_distance(const at::Tensor& x, const at::Tensor& target) {
  // A C++ Function cannot run inside torch.func, even on tensors that it has not wrapped.
  const bool is_transformed =
      c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
  return !is_transformed && suit_kernels(x, target) ? MeanSquaredDistance::apply(x, target)
                                                    : at::mse_loss(x, target);
}

}  // namespace highway_ext::histogram
