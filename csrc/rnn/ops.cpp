// A layer's forward pass is one large product that projects every token, followed by the
// recurrence. Its backward pass is the recurrence in reverse, followed by one large product for
// each gradient.
#include "rnn/ops.h"

#include <ATen/DeviceGuard.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "common/checks.h"
#include "common/upload.h"
#include "rnn/checks.h"
#include "rnn/primitives.h"

namespace highway_ext::rnn {
namespace {

at::TensorOptions checked_options(const at::Tensor& input) {
  check_device(kCaller, "input", input);
  return input.options().dtype(compute_type(input));
}

// The state of one call of either operator: its checked sizes, its device guard, and the temporary
// tensors that the kernels' pointers point into.
class Call {
 public:
  Call(const at::Tensor& input, const at::Tensor& weight_ih, const at::Tensor& weight_hh,
       const Rows& rows, const OptionalTensor& mask, bool highway, bool reverse)
      : sizes(check_layer(input, weight_ih, weight_hh, rows, mask, highway)),
        options(checked_options(input)),
        acc_options(options.dtype(acc_type(input.scalar_type()))),
        device_guard_(input.device()) {
    recurrent = converted(weight_hh).contiguous();
    layer = {.dtype = dtype_of(recurrent),
             .highway = highway,
             .reverse = reverse,
             .steps = static_cast<int>(sizes.steps),
             .batch = static_cast<int>(sizes.batch),
             .hidden = static_cast<int>(sizes.hidden),
             .padded = static_cast<int>(sizes.padded),
             .tokens = static_cast<int>(sizes.tokens),
             .token_stride = static_cast<int>(reverse ? -input.size(1) : input.size(1)),
             .lengths = static_cast<const int32_t*>(unconverted_data_of(rows.lengths)),
             .starts = static_cast<const int32_t*>(unconverted_data_of(rows.starts)),
             .weight_hh = recurrent.const_data_ptr(),
             .mask = unconverted_data_of(mask)};
  }

  at::Tensor converted(const at::Tensor& tensor) const { return tensor.to(options); }

  // Returns the tensor's contiguous data in the compute type, or null if there is no tensor. The
  // pointer is valid as long as this Call.
  const void* data_of(const OptionalTensor& tensor) {
    return tensor ? unconverted_data_of(converted(*tensor)) : nullptr;
  }

  // Returns the input as a [tokens, padded features] matrix.
  at::Tensor tokens_of(const at::Tensor& input, bool clear_padding) const {
    const int64_t columns = round_up(sizes.features, kFeatureAlignment);
    return (clear_padding && layer.has_padding()
                ? copy_padded(converted(input), input.size(1), columns, layer.lengths)
                : padded(converted(input), input.size(1), columns))
        .flatten(0, 1);
  }

  at::Tensor input_weight(const at::Tensor& weight_ih) const {
    return padded_weight(converted(weight_ih), sizes.hidden,
                         round_up(sizes.features, kFeatureAlignment));
  }

  // Views a [steps, batch, hidden] tensor as a [tokens, hidden] matrix, and copies it only if its
  // strides require that. So the gradient of a sum, or of half a concatenation, is read in place.
  StridedMatrix matrix_of(const OptionalTensor& tensor) {
    if (!tensor) return {};
    at::Tensor matrix = converted(*tensor).flatten(0, 1);
    if (std::max(matrix.stride(0), matrix.stride(1)) > kMaxStride) {
      matrix = matrix.clone(at::MemoryFormat::Contiguous);
    }
    return {temporaries_.emplace_back(matrix).const_data_ptr(), matrix.stride(0), matrix.stride(1)};
  }

  at::Tensor product(const at::Tensor& left, const at::Tensor& right) const {
    at::Tensor result = left.new_empty({left.size(0), right.size(1)});
    multiply(left, right, result);
    return result;
  }

  // Undoes padded_weight.
  at::Tensor unpadded_weight(const at::Tensor& weight, int64_t columns) const {
    return weight.unflatten(0, {-1, sizes.padded})
        .narrow(1, 0, sizes.hidden)
        .narrow(2, 0, columns)
        .contiguous()
        .flatten(0, 1);
  }

  at::Tensor new_state() const { return recurrent.new_empty({sizes.batch, sizes.hidden}); }

  // Returns a state, or its gradient, after a sequence of no steps.
  at::Tensor carried_over(const OptionalTensor& state) const {
    return state ? new_state().copy_(*state) : new_state().zero_();
  }

  const Sizes sizes;
  const at::TensorOptions options;
  const at::TensorOptions acc_options;
  at::Tensor recurrent;
  Layer layer{};

 private:
  const void* unconverted_data_of(const OptionalTensor& tensor) {
    return tensor ? temporaries_.emplace_back(tensor->contiguous()).const_data_ptr() : nullptr;
  }

  const c10::DeviceGuard device_guard_;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
  const at::AutoDispatchBelowADInplaceOrView untracked_views_;
  c10::SmallVector<at::Tensor, 8> temporaries_;
};

// Copies the first `gates` gates out of the padded column sums.
at::Tensor bias_gradient(const at::Tensor& sums, int64_t gates, const Sizes& sizes,
                         at::ScalarType dtype) {
  at::Tensor gradient = sums.new_empty({gates * sizes.hidden}, dtype);
  gradient.view({gates, sizes.hidden})
      .copy_(sums.view({-1, sizes.padded}).narrow(0, 0, gates).narrow(1, 0, sizes.hidden));
  return gradient;
}

}  // namespace

at::Tensor prepare_lengths(const at::Tensor& lengths, const at::Tensor& input) {
  check_lengths(lengths, input);
  check_device(kCaller, "input", input);
  const c10::DeviceGuard device_guard(input.device());
  const at::Device place = lengths.is_cpu() ? lengths.device() : input.device();
  // In float64 a bad length of any dtype stays bad. A narrower type could wrap it into range.
  const at::Tensor narrowed =
      checked_lengths(lengths.to(place, at::kDouble).contiguous(), input.size(0));
  return narrowed.is_cpu() ? upload(narrowed, input.device()) : narrowed;
}

std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor> forward(
    const at::Tensor& input, const at::Tensor& weight_ih, const at::Tensor& weight_hh,
    const OptionalTensor& bias_ih, const OptionalTensor& bias_hh, const OptionalTensor& h_0,
    const OptionalTensor& c_0, const OptionalTensor& lengths, const OptionalTensor& mask,
    bool highway, bool reverse, bool save, const OptionalTensor& starts, int64_t longest) {
  Call call(input, weight_ih, weight_hh, {lengths, starts, longest}, mask, highway, reverse);
  const Sizes& sizes = call.sizes;
  check_tensor("bias_ih", bias_ih, {sizes.projections * sizes.hidden}, input);
  check_tensor("bias_hh", bias_hh, {sizes.gates * sizes.hidden}, input);
  check_tensor("h_0", h_0, {sizes.batch, sizes.hidden}, input);
  check_tensor("c_0", c_0, {sizes.batch, sizes.hidden}, input);

  const at::Tensor output =
      input.new_empty({input.size(0), input.size(1), sizes.hidden}, call.options);
  const at::Tensor gates = output.new_empty({sizes.tokens, sizes.saved * sizes.padded});
  const at::Tensor cells =
      output.new_empty({save ? sizes.tokens : 0, sizes.padded}, call.acc_options);
  const bool empty = sizes.tokens == 0;
  const at::Tensor h_n = empty ? call.carried_over(h_0) : call.new_state();
  const at::Tensor c_n = empty ? call.carried_over(c_0) : call.new_state();
  if (!empty) {
    // The projections of padding are never read, so NaN there does no harm.
    multiply(call.tokens_of(input, /*clear_padding=*/false), call.input_weight(weight_ih).t(),
             gates.narrow(1, 0, sizes.projections * sizes.padded));
    const ForwardArgs args{.layer = call.layer,
                           .bias_ih = call.data_of(bias_ih),
                           .bias_hh = call.data_of(bias_hh),
                           .h_0 = call.data_of(h_0),
                           .c_0 = call.data_of(c_0),
                           .gates = gates.data_ptr(),
                           .cells = save ? cells.data_ptr() : nullptr,
                           .output = output.data_ptr(),
                           .h_n = h_n.data_ptr(),
                           .c_n = c_n.data_ptr()};
    recur_forward(args, call.recurrent);
  }
  const at::ScalarType dtype = input.scalar_type();
  return {output.to(dtype), h_n.to(dtype), c_n.to(dtype),
          save ? gates : gates.new_empty({0, gates.size(1)}), cells};
}

std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor>
backward(const OptionalTensor& grad_output, const OptionalTensor& grad_h_n,
         const OptionalTensor& grad_c_n, const at::Tensor& input, const at::Tensor& weight_ih,
         const at::Tensor& weight_hh, const OptionalTensor& lengths, const OptionalTensor& mask,
         const at::Tensor& output, const at::Tensor& gates, const at::Tensor& cells, bool highway,
         bool reverse, std::array<bool, 4> wanted, const OptionalTensor& starts, int64_t longest) {
  Call call(input, weight_ih, weight_hh, {lengths, starts, longest}, mask, highway, reverse);
  const Sizes& sizes = call.sizes;
  const at::ScalarType dtype = input.scalar_type();
  check_tensor("grad_output", grad_output, {input.size(0), input.size(1), sizes.hidden}, input);
  check_tensor("grad_h_n", grad_h_n, {sizes.batch, sizes.hidden}, input);
  check_tensor("grad_c_n", grad_c_n, {sizes.batch, sizes.hidden}, input);
  check_tensor("output", output, {input.size(0), input.size(1), sizes.hidden}, input);
  check_tensor("gates", gates, {sizes.tokens, sizes.saved * sizes.padded}, input,
               call.recurrent.scalar_type());
  check_tensor("cells", cells, {sizes.tokens, sizes.padded}, input, acc_type(dtype));
  const auto aligned = [&](const at::Tensor& matrix) {
    return padded(matrix.unsqueeze(0), matrix.size(0), matrix.size(1))[0];
  };
  const at::Tensor saved_gates = aligned(gates), saved_cells = aligned(cells);

  const at::Tensor grad_gates = gates.new_empty({sizes.tokens, sizes.projections * sizes.padded});
  const bool empty = sizes.tokens == 0;
  const at::Tensor grad_h_0 = empty ? call.carried_over(grad_h_n) : call.new_state();
  const at::Tensor grad_c_0 = empty ? call.carried_over(grad_c_n) : call.new_state();
  at::Tensor bias_terms = grad_gates;
  if (!empty) {
    const BackwardArgs args{.layer = call.layer,
                            .gates = saved_gates.const_data_ptr(),
                            .cells = saved_cells.const_data_ptr(),
                            .output = call.data_of(output),
                            .grad_output = call.matrix_of(grad_output),
                            .grad_h_n = call.data_of(grad_h_n),
                            .grad_c_n = call.data_of(grad_c_n),
                            .grad_gates = grad_gates.data_ptr(),
                            .grad_h_0 = grad_h_0.data_ptr(),
                            .grad_c_0 = grad_c_0.data_ptr()};
    bias_terms = recur_backward(args, call.recurrent, grad_gates);
  }

  std::array<at::Tensor, 5> grads;
  auto& [grad_input, grad_weight_ih, grad_weight_hh, grad_bias_ih, grad_bias_hh] = grads;
  const auto [wants_input, wants_weight_ih, wants_weight_hh, wants_biases] = wanted;
  if (wants_input) {
    const at::Tensor weight = call.input_weight(weight_ih);
    grad_input = call.product(grad_gates, weight)
                     .narrow(1, 0, sizes.features)
                     .contiguous()
                     .view(input.sizes());
  }
  if (wants_weight_ih) {
    // Padding has zero gradients, but must still be cleared, since zero times NaN is NaN.
    const at::Tensor tokens = call.tokens_of(input, /*clear_padding=*/true);
    grad_weight_ih = call.unpadded_weight(call.product(grad_gates.t(), tokens), sizes.features);
  }
  if (wants_weight_hh) {
    const int64_t gate_columns = sizes.gates * sizes.padded;
    const at::Tensor masked_h = saved_gates.narrow(1, gate_columns, sizes.padded);
    grad_weight_hh = call.unpadded_weight(
        call.product(grad_gates.narrow(1, 0, gate_columns).t(), masked_h), sizes.hidden);
  }
  if (wants_biases) {
    const at::Tensor sums = bias_terms.sum(0, /*keepdim=*/false, acc_type(dtype));
    grad_bias_ih = bias_gradient(sums, sizes.projections, sizes, dtype);
    grad_bias_hh = bias_gradient(sums, sizes.gates, sizes, dtype);
  }
  for (at::Tensor& grad : grads) grad = grad.defined() ? grad.to(dtype) : input.new_empty({0});
  return {grad_input,   grad_weight_ih,     grad_weight_hh,    grad_bias_ih,
          grad_bias_hh, grad_h_0.to(dtype), grad_c_0.to(dtype)};
}

}  // namespace highway_ext::rnn
