// The convolution's derivatives. Each is made of differentiable operators, so any order works.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/convolution.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "conv/gradients.h"
#include "conv/ops.h"

namespace highway_ext::conv {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Returns whether a call must go through its autograd Function. A C++ Function supports neither
// forward mode nor torch.func, so this refuses those.
bool is_tracked(const char* caller, const at::Tensor& tensor) {
  if (!tensor.defined()) return false;
  TORCH_CHECK_NOT_IMPLEMENTED(!tensor._fw_grad(/*level=*/0).defined(), caller,
                              ": forward-mode derivatives are not supported");
  if (!at::GradMode::is_enabled() || !tensor.requires_grad()) return false;
  TORCH_CHECK_NOT_IMPLEMENTED(
      !tensor.key_set().has(c10::DispatchKey::FuncTorchGradWrapper), caller,
      ": torch.func's derivatives are not supported, but torch.autograd's are");
  return true;
}

// A copy of the options, saved for the backward pass.
class SavedOptions {
 public:
  static void save(AutogradContext* context, const Options& options) {
    context->saved_data["stride"] = options.stride;
    context->saved_data["padding"] =
        options.padding ? c10::IValue(*options.padding) : c10::IValue();
    context->saved_data["dilation"] = options.dilation;
    context->saved_data["groups"] = options.groups;
  }

  explicit SavedOptions(AutogradContext* context)
      : stride_(context->saved_data["stride"].toDimVector()),
        dilation_(context->saved_data["dilation"].toDimVector()),
        groups_(context->saved_data["groups"].toInt()) {
    const c10::IValue& padding = context->saved_data["padding"];
    if (!padding.isNone()) padding_ = padding.toDimVector();
  }

  Geometry geometry(const at::Tensor& input, const at::Tensor& weight) const {
    at::OptionalIntArrayRef padding;
    if (padding_) padding = at::IntArrayRef(*padding_);
    return Checks("conv2d").geometry(input.sym_sizes(), weight.sym_sizes(),
                                     {stride_, padding, dilation_, groups_});
  }

 private:
  at::DimVector stride_, dilation_;
  std::optional<at::DimVector> padding_;
  int64_t groups_;
};

at::Tensor bias_gradient(const at::Tensor& grad_output, const at::Tensor& weight) {
  if (weight.sym_size(1) == 0) return grad_output.new_zeros_symint({weight.sym_size(0)});
  return grad_output.dim() == 4 ? grad_output.sum({0, 2, 3}) : grad_output.sum({1, 2});
}

struct InstrumentableConv2d : torch::autograd::Function<InstrumentableConv2d> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                            const Options& options) {
    context->save_for_backward({input, weight});
    context->saved_data["has_bias"] = bias.has_value() && bias->defined();
    SavedOptions::save(context, options);
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return dispatch_conv2d(input, weight, bias, options.stride, options.padding, options.dilation,
                           options.groups);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const at::Tensor &input = saved[0], &weight = saved[1], &grad_output = grads[0];
    const Geometry geometry = SavedOptions(context).geometry(input, weight);
    variable_list results(4);
    if (context->needs_input_grad(0)) {
      results[0] = gradient(/*of_weight=*/false, grad_output, input, weight, geometry, {});
    }
    if (context->needs_input_grad(1)) {
      results[1] = gradient(/*of_weight=*/true, grad_output, input, weight, geometry, {});
    }
    if (context->saved_data["has_bias"].toBool() && context->needs_input_grad(2)) {
      results[2] = bias_gradient(grad_output, weight);
    }
    return results;
  }
};

// The cuDNN flags apply only to the call itself. Its derivatives use PyTorch's global settings.
struct ConvGradient : torch::autograd::Function<ConvGradient> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& grad_output,
                            const at::Tensor& input, const at::Tensor& weight, bool of_weight,
                            const Options& options, const CudnnFlags& flags) {
    context->save_for_backward({grad_output, of_weight ? input : weight});
    context->saved_data["of_weight"] = of_weight;
    SavedOptions::save(context, options);
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return dispatch_flagged_gradient(of_weight, grad_output, input, weight, options.stride,
                                     options.padding.value(), options.dilation, options.groups,
                                     flags.benchmark, flags.deterministic, flags.allow_tf32);
  }

  // Both gradients are those of <grad_output, convolution(input, weight)>, which is linear in each
  // of the three. So the incoming gradient takes the place of the tensor that was differentiated.
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const bool of_weight = context->saved_data["of_weight"].toBool();
    const at::Tensor& input = of_weight ? saved[1] : grads[0];
    const at::Tensor& weight = of_weight ? grads[0] : saved[1];
    const Geometry geometry = SavedOptions(context).geometry(input, weight);
    variable_list results(6);
    if (context->needs_input_grad(0)) {
      results[0] = at::convolution(aligned(input), aligned(weight), std::nullopt, geometry.stride,
                                   geometry.padding, geometry.dilation, /*transposed=*/false,
                                   at::DimVector(geometry.stride.size(), 0), geometry.groups);
    }
    const size_t factor = of_weight ? 1 : 2;
    if (context->needs_input_grad(factor)) {
      results[factor] = gradient(!of_weight, saved[0], input, weight, geometry, {});
    }
    return results;
  }
};

at::Tensor track_conv2d(const at::Tensor& input, const at::Tensor& weight,
                        const std::optional<at::Tensor>& bias, at::IntArrayRef stride,
                        at::OptionalIntArrayRef padding, at::IntArrayRef dilation, int64_t groups) {
  if (is_tracked("conv2d", input) || is_tracked("conv2d", weight) ||
      (bias && is_tracked("conv2d", *bias))) {
    return InstrumentableConv2d::apply(input, weight, bias,
                                       Options{stride, padding, dilation, groups});
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return dispatch_conv2d(input, weight, bias, stride, padding, dilation, groups);
}

at::Tensor track_flagged_gradient(bool of_weight, const at::Tensor& grad_output,
                                  const at::Tensor& input, const at::Tensor& weight,
                                  at::IntArrayRef stride, at::IntArrayRef padding,
                                  at::IntArrayRef dilation, int64_t groups,
                                  std::optional<bool> benchmark, std::optional<bool> deterministic,
                                  std::optional<bool> allow_tf32) {
  const char* caller =
      of_weight ? "conv_backward_weight with flags" : "conv_backward_input with flags";
  if (is_tracked(caller, grad_output) || is_tracked(caller, of_weight ? input : weight)) {
    return ConvGradient::apply(grad_output, input, weight, of_weight,
                               Options{stride, padding, dilation, groups},
                               CudnnFlags{benchmark, deterministic, allow_tf32});
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return dispatch_flagged_gradient(of_weight, grad_output, input, weight, stride, padding, dilation,
                                   groups, benchmark, deterministic, allow_tf32);
}

}  // namespace

TORCH_LIBRARY_IMPL(highway_ext, Autograd, library) {
  library.impl("conv2d", &track_conv2d);
  library.impl("conv_flagged_gradient", &track_flagged_gradient);
}

}  // namespace highway_ext::conv
