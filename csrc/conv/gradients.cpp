#include "conv/gradients.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>

#include <algorithm>
#include <vector>

#include "common/checks.h"
#include "common/tensors.h"
#include "conv/settings.h"

namespace highway_ext::conv {
namespace {

// Returns how many parts to cut the batch into. Past 2^31 elements cuDNN takes far slower kernels,
// and for the gradient of a channels-last input it takes one that practically never ends.
int64_t parts_for(const at::Tensor& grad_output, const at::Tensor& input) {
  const std::optional<int64_t> inputs = input.sym_numel().maybe_as_int();
  const std::optional<int64_t> outputs = grad_output.sym_numel().maybe_as_int();
  if (!input.is_cuda() || !inputs || !outputs || std::max(*inputs, *outputs) <= INT32_MAX) return 1;
  const int64_t batch = input.size(0), per_image = std::max(*inputs, *outputs) / batch;
  return 1 + (batch - 1) / std::max<int64_t>(INT32_MAX / per_image, 1);
}

// oneDNN crashes on some gradients, or gets them wrong, so those are computed in a wider dtype. Two
// cases take float64, for which ATen does not use oneDNN: the input's gradient of a strided layer
// with very many outputs, and the weight's gradient of a strided or dilated 1x1 layer with fewer
// channels than a vector holds. Any other weight gradient in bfloat16 takes float32, because it
// fails on too many shapes to list.
at::ScalarType safe_dtype(bool of_weight, const at::Tensor& weight, at::IntArrayRef stride,
                          at::IntArrayRef dilation, int64_t groups) {
  constexpr int64_t kVectorChannels = 16, kSafeOutputs = 8192;
  const auto all_one = [](auto sizes) {
    return std::all_of(sizes.begin(), sizes.end(), [](const auto& size) { return size == 1; });
  };
  const at::ScalarType dtype = weight.scalar_type();
  if (!weight.is_cpu()) return dtype;
  const c10::SymIntArrayRef shape = weight.sym_sizes();
  if (!of_weight) return !all_one(stride) && shape[0] / groups > kSafeOutputs ? at::kDouble : dtype;
  const bool skips_pixels = !all_one(stride) || !all_one(dilation);
  if (skips_pixels && all_one(shape.slice(2)) && shape[1] < kVectorChannels) return at::kDouble;
  return dtype == at::kBFloat16 ? at::kFloat : dtype;
}

at::Tensor run(bool of_weight, const at::Tensor& grad_output, const at::Tensor& input,
               const at::Tensor& weight, at::IntArrayRef stride, at::IntArrayRef padding,
               at::IntArrayRef dilation, int64_t groups, const CudnnFlags& flags) {
  const ScopedSettings settings(flags);
  const std::vector<int64_t> output_padding(stride.size(), 0);
  const auto differentiate = [&](const at::Tensor& grads, const at::Tensor& images,
                                 const at::Tensor& filters) {
    auto gradients = at::convolution_backward(
        grads, images, filters, std::nullopt, stride, padding, dilation,
        /*transposed=*/false, output_padding, groups, {!of_weight, of_weight, false});
    return std::move(of_weight ? std::get<1>(gradients) : std::get<0>(gradients));
  };
  const at::ScalarType dtype = safe_dtype(of_weight, weight, stride, dilation, groups);
  if (dtype != weight.scalar_type()) {
    return differentiate(grad_output.to(dtype), input.to(dtype), weight.to(dtype))
        .to(weight.scalar_type());
  }

  const auto run_part = [&](const at::Tensor& grads, const at::Tensor& images) {
    return differentiate(aligned(grads), aligned(images), aligned(weight));
  };
  const int64_t parts = parts_for(grad_output, input);
  if (parts == 1) return run_part(grad_output, input);

  std::vector<at::Tensor> results = grad_output.chunk(parts);
  std::transform(results.begin(), results.end(), input.chunk(parts).begin(), results.begin(),
                 run_part);
  return of_weight ? at::stack(results).sum(0) : at::cat(results);
}

// ATen's choice of layout depends on the device, which a meta kernel does not know. This returns
// its usual choice.
at::MemoryFormat format_of_gradient(const at::Tensor& input, const at::Tensor& weight) {
  const at::MemoryFormat format = input.suggest_memory_format();
  return format == at::MemoryFormat::Contiguous ? weight.suggest_memory_format() : format;
}

Geometry check_gradient(const char* caller, const char* name, const at::Tensor& factor,
                        c10::SymIntArrayRef input_size, c10::SymIntArrayRef weight_size,
                        const at::Tensor& grad_output, const Options& options) {
  const Checks check(caller);
  check.alike("grad_output", grad_output, name, factor);
  check_dtype(caller, name, factor, factor.is_floating_point(), "a floating-point one");
  Geometry geometry = check.geometry(input_size, weight_size, options);
  const c10::SymIntArrayRef expected = geometry.output_shape;
  TORCH_CHECK_VALUE(grad_output.sym_sizes() == expected, caller, ": grad_output has shape ",
                    grad_output.sym_sizes(), ", but ", expected, " is expected for input ",
                    input_size, " and weight ", weight_size, " with stride ", options.stride,
                    ", padding ", at::IntArrayRef(geometry.padding), " and dilation ",
                    options.dilation);
  return geometry;
}

// ATen cannot differentiate its own gradient while sizes are symbolic.
bool is_traced_for_autograd(const at::Tensor& grad_output, const at::Tensor& factor) {
  return at::GradMode::is_enabled() && (grad_output.requires_grad() || factor.requires_grad()) &&
         (grad_output.unsafeGetTensorImpl()->has_symbolic_sizes_strides() ||
          factor.unsafeGetTensorImpl()->has_symbolic_sizes_strides());
}

// Returns the extra padding on the far sides, which ATen's convolution cannot express, as a list
// for constant_pad_nd. A `sign` of 1 adds that padding, and -1 removes it.
at::DimVector uneven_padding(const Geometry& geometry, int sign) {
  at::DimVector sides;
  for (size_t i = geometry.padding.size(); i-- > 0;) {
    sides.append({0, sign * (geometry.padding_after[i] - geometry.padding[i])});
  }
  return sides;
}

}  // namespace

at::Tensor aligned(const at::Tensor& tensor) {
  const bool is_plain = tensor.is_cuda() && !at::isTensorSubclassLike(tensor);
  return is_plain && !is_aligned(tensor) ? tensor.clone() : tensor;
}

at::Tensor backward_weight(const at::Tensor& input, c10::SymIntArrayRef weight_size,
                           const at::Tensor& grad_output, const Options& options,
                           const CudnnFlags& flags) {
  constexpr const char* kCaller = "conv_backward_weight";
  check_dense(kCaller, "input", input);
  const Geometry geometry =
      check_gradient(kCaller, "input", input, input.sym_sizes(), weight_size, grad_output, options);
  // ATen would launch a kernel to fill out an expanded weight, which it then does not read.
  const at::MemoryFormat format =
      geometry.batched ? input.suggest_memory_format() : at::MemoryFormat::Contiguous;
  const at::Tensor weight = at::empty_symint(weight_size, input.options(), format);
  return gradient(/*of_weight=*/true, grad_output, input, weight, geometry, flags);
}

at::Tensor backward_input(c10::SymIntArrayRef input_size, const at::Tensor& weight,
                          const at::Tensor& grad_output, const Options& options,
                          const CudnnFlags& flags) {
  constexpr const char* kCaller = "conv_backward_input";
  check_dense(kCaller, "weight", weight);
  const Geometry geometry = check_gradient(kCaller, "weight", weight, input_size,
                                           weight.sym_sizes(), grad_output, options);
  const at::Tensor input = at::empty({1}, weight.options()).expand_symint(input_size);
  return gradient(/*of_weight=*/false, grad_output, input, weight, geometry, flags);
}

at::Tensor gradient(bool of_weight, const at::Tensor& grad_output, const at::Tensor& input,
                    const at::Tensor& weight, const Geometry& geometry, const CudnnFlags& flags) {
  const bool even = geometry.padding == geometry.padding_after;
  const at::Tensor grads = geometry.batched ? grad_output : grad_output.unsqueeze(0);
  at::Tensor images = geometry.batched ? input : input.unsqueeze(0);
  if (!even) images = at::constant_pad_nd(images, uneven_padding(geometry, 1));

  at::Tensor result =
      flags.benchmark || flags.deterministic || flags.allow_tf32 ||
              is_traced_for_autograd(grads, of_weight ? images : weight)
          ? dispatch_flagged_gradient(of_weight, grads, images, weight, geometry.stride,
                                      geometry.padding, geometry.dilation, geometry.groups,
                                      flags.benchmark, flags.deterministic, flags.allow_tf32)
          : run(of_weight, grads, images, weight, geometry.stride, geometry.padding,
                geometry.dilation, geometry.groups, {});
  if (of_weight) return result;
  if (!even) result = at::constant_pad_nd(result, uneven_padding(geometry, -1));
  return geometry.batched ? result : result.squeeze(0);
}

at::Tensor flagged_gradient(bool of_weight, const at::Tensor& grad_output, const at::Tensor& input,
                            const at::Tensor& weight, at::IntArrayRef stride,
                            at::IntArrayRef padding, at::IntArrayRef dilation, int64_t groups,
                            std::optional<bool> benchmark, std::optional<bool> deterministic,
                            std::optional<bool> allow_tf32) {
  // ATen does not check grad_output's shape.
  const char* caller = of_weight ? "conv_backward_weight" : "conv_backward_input";
  check_dense(caller, "input", input);
  Checks(caller).alike("weight", weight, "input", input);
  const Geometry geometry =
      check_gradient(caller, "input", input, input.sym_sizes(), weight.sym_sizes(), grad_output,
                     {stride, padding, dilation, groups});
  return run(of_weight, grad_output, input, weight, geometry.stride, geometry.padding,
             geometry.dilation, groups, {benchmark, deterministic, allow_tf32})
      .contiguous(format_of_gradient(input, weight));
}

at::Tensor flagged_gradient_meta(bool of_weight, const at::Tensor& /*grad_output*/,
                                 const at::Tensor& input, const at::Tensor& weight,
                                 at::IntArrayRef /*stride*/, at::IntArrayRef /*padding*/,
                                 at::IntArrayRef /*dilation*/, int64_t /*groups*/,
                                 std::optional<bool> /*benchmark*/,
                                 std::optional<bool> /*deterministic*/,
                                 std::optional<bool> /*allow_tf32*/) {
  return at::empty_symint((of_weight ? weight : input).sym_sizes(), input.options(),
                          format_of_gradient(input, weight));
}

at::Tensor dispatch_flagged_gradient(bool of_weight, const at::Tensor& grad_output,
                                     const at::Tensor& input, const at::Tensor& weight,
                                     at::IntArrayRef stride, at::IntArrayRef padding,
                                     at::IntArrayRef dilation, int64_t groups,
                                     std::optional<bool> benchmark,
                                     std::optional<bool> deterministic,
                                     std::optional<bool> allow_tf32) {
  const auto find = [] {
    return c10::Dispatcher::singleton().findSchema({"highway_ext::conv_flagged_gradient", ""});
  };
#ifdef HIGHWAY_EXT_JIT  // The JIT registers no operators, and the library may not be loaded.
  if (!find()) {
    return flagged_gradient(of_weight, grad_output, input, weight, stride, padding, dilation,
                            groups, benchmark, deterministic, allow_tf32);
  }
#endif
  static const auto handle = find().value().typed<FlaggedGradient>();
  return handle.call(of_weight, grad_output, input, weight, stride, padding, dilation, groups,
                     benchmark, deterministic, allow_tf32);
}

}  // namespace highway_ext::conv
