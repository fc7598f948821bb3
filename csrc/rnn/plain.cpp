#include "rnn/plain.h"

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/gru.h>
#include <ATen/ops/lstm.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <atomic>

#include "common/dispatch.h"
#include "common/tensors.h"
#include "rnn/checks.h"
#include "rnn/executor.h"
#include "rnn/ops.h"

namespace highway_ext::rnn {
namespace {

std::atomic<bool> prefers_kernels{false};

bool is_dense_float(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_nested() && tensor.is_floating_point() &&
         tensor.element_size() > 1;
}

[[maybe_unused]] Layer sizes_of(const Work& work, const PlainLayer& plain) {
  const auto narrowed = [](int64_t size) {
    return static_cast<int>(std::clamp<int64_t>(size, 1, INT32_MAX));
  };
  Layer layer{};
  layer.dtype = dtype_of(work.dtype);
  layer.cell = cell_named(work.is_gru ? Gru::kName : Lstm::kName).value();
  layer.steps = narrowed(work.steps);
  layer.batch = narrowed(work.batch);
  layer.features = narrowed(plain.features);
  layer.proj_size = plain.proj_size > 0 ? narrowed(plain.proj_size) : 0;
  layer.hidden = narrowed(work.hidden);
  return layer;
}

}  // namespace

// The bounds come from measurements: see "Which code runs" in docs/reference/rnn.md.
bool is_faster_on_gpu(const Work& work, bool tf32) {
  if (work.steps <= kFewSteps) return true;
  if (work.dtype == at::kDouble) return false;  // It has only the stepwise path.
  if (work.dtype == at::kFloat && !tf32) {
    // cuDNN has a persistent GRU for these sizes, which the row path cannot hold.
    const bool is_small_gru =
        work.is_gru && work.hidden > 96 && work.hidden <= 128 && work.batch <= 64;
    return !is_small_gru || work.trains || work.is_ragged || work.steps < 512;
  }
  // Here matrix products take all the time, and cuDNN leaves out the rows that have ended.
  const bool is_wide = work.hidden >= 1280 && work.batch > 128, is_tall = work.batch > 512;
  if ((is_wide && (work.is_ragged || work.has_projection)) ||
      (work.hidden > 2048 && is_tall && work.trains) ||
      (work.is_ragged && work.hidden >= 640 && is_tall)) {
    // Under bfloat16 autocast cuDNN computes in float16, where small gradients vanish.
    return work.trains && work.dtype == at::kBFloat16;
  }
  return true;
}

// The bounds come from the CPU's table in docs/performance.md.
bool is_faster_on_cpu(const Work& work) {
  if (work.dtype != at::kFloat) return false;
  // PyTorch gives an LSTM's full rows to oneDNN, which is slow to start and then as fast as we are.
  if (!work.is_gru && !work.is_ragged && at::hasMKLDNN() &&
      at::globalContext().userEnabledMkldnn()) {
    return work.steps * work.batch <= 128 && (work.batch <= 16 || work.hidden <= 256);
  }
  // It loops over the rest, with the weights as they lie. Packing large ones takes a few steps.
  return work.hidden <= 128 || work.steps >= std::min<int64_t>(work.hidden / 32, 16);
}

void prefer_kernels(bool always) { prefers_kernels = always; }

std::optional<at::ScalarType> autocast_dtype(const at::Tensor& tensor) {
  const at::DeviceType device = tensor.device().type();
  const bool is_on =
      (tensor.is_cpu() || tensor.is_cuda()) && at::autocast::is_autocast_enabled(device);
  return is_on ? std::optional(at::autocast::get_autocast_dtype(device)) : std::nullopt;
}

PlainCall::PlainCall(const PlainLayer& layer, const at::Tensor& input,
                     const OptionalTensor& batch_sizes)
    : layer_(layer), input_(input), batch_sizes_(batch_sizes), autocast_(autocast_dtype(input)) {
  const bool has_kernels = input.is_cpu() || (kWithCuda && input.is_cuda());
  if (!has_kernels || !is_dense_float(input) || input.numel() == 0) return;
  if (batch_sizes) {
    const bool is_table = batch_sizes->is_cpu() && batch_sizes->dim() == 1 &&
                          batch_sizes->scalar_type() == at::kLong && batch_sizes->numel() > 0;
    if (!is_table || input.dim() != 2) return;
    steps_ = batch_sizes->numel(), batch_ = *batch_sizes->const_data_ptr<int64_t>();
  } else if (input.dim() == 3) {
    steps_ = input.size(layer.batch_first ? 1 : 0), batch_ = input.size(layer.batch_first ? 0 : 1);
  } else if (input.dim() == 2) {
    steps_ = input.size(0);
  }
}

at::ScalarType PlainCall::computed_dtype(const at::Tensor& tensor) const {
  return counted_as(tensor, autocast_);
}

at::DimVector PlainCall::shape_of_state(size_t part) const {
  const bool is_projected = part == 0 && layer_.proj_size > 0;
  return {directions(), batch_, is_projected ? layer_.proj_size : layer_.hidden};
}

bool PlainCall::is_faster() const {
  if (steps_ == 0 || (layer_.proj_size > 0 && !input_.is_cuda())) return false;
  if (prefers_kernels) return true;
  const Work work{.is_gru = layer_.is_gru,
                  .hidden = layer_.hidden,
                  .batch = batch_,
                  .steps = steps_,
                  .dtype = computed_dtype(input_),
                  .trains = c10::GradMode::is_enabled(),
                  .is_ragged = batch_sizes_ && input_.size(0) / steps_ != batch_,
                  .has_projection = layer_.proj_size > 0};
  // Joining packed rows costs the host as much as several steps would gain.
  const bool repays_joining =
      input_.is_cuda() ? steps_ > kFewSteps : steps_ >= 12 && (work.is_gru || work.is_ragged);
  if (batch_sizes_ && !repays_joining) return false;
  if constexpr (kWithCuda) {
    if (input_.is_cuda()) {
      return is_faster_on_gpu(work, on_gpu::allows_tf32()) &&
             on_gpu::suits_the_card(input_.device(), sizes_of(work, layer_));
    }
  }
  return is_faster_on_cpu(work);
}

bool PlainCall::is_ordinary(at::TensorList weights, at::TensorList state) const {
  if (steps_ == 0 || input_.size(-1) != layer_.features) return false;
  if (input_.numel() / layer_.features > kMaxTokens) return false;
  const int64_t each = (layer_.bias ? 4 : 2) + (layer_.proj_size > 0 ? 1 : 0);
  if (static_cast<int64_t>(weights.size()) != directions() * each) return false;
  const auto is_like_input = [&, dtype = computed_dtype(input_)](const at::Tensor& tensor) {
    return is_dense_float(tensor) && tensor.device() == input_.device() &&
           computed_dtype(tensor) == dtype;
  };
  for (size_t part = 0; part < state.size(); ++part) {
    at::DimVector shape = shape_of_state(part);
    if (!batch_sizes_ && input_.dim() == 2) shape.erase(shape.begin() + 1);
    if (!is_like_input(state[part]) || state[part].sizes() != at::IntArrayRef(shape)) return false;
  }
  return std::all_of(weights.begin(), weights.end(), is_like_input);
}

std::optional<Results> PlainCall::run(std::vector<at::Tensor> weights, at::TensorList state,
                                      const OptionalTensor& resets) const {
  if (layer_.proj_size > 0 && !input_.is_cuda()) return std::nullopt;
  const bool is_batched = input_.dim() == 3, transposes = is_batched && layer_.batch_first;
  const auto time_major = [&](const at::Tensor& tensor) {
    return transposes ? tensor.transpose(0, 1) : is_batched ? tensor : tensor.unsqueeze(1);
  };
  Stack stack{.input = time_major(input_),
              .weights = std::move(weights),
              .cell = layer_.is_gru ? Gru::kName : Lstm::kName,
              .ways = layer_.bidirectional ? 2 : 1,
              .has_bias_ih = layer_.bias,
              .has_bias_hh = layer_.bias,
              .has_weight_hr = layer_.proj_size > 0,
              .dtype = autocast_};
  if (resets) {
    const bool fits = resets->layout() == at::kStrided && !resets->is_nested() &&
                      resets->scalar_type() == at::kBool && resets->device() == input_.device() &&
                      resets->sizes() == input_.sizes().slice(0, input_.dim() - 1);
    if (!fits) return std::nullopt;
    stack.resets = time_major(*resets);
  }
  for (size_t part = 0; part < state.size(); ++part) {
    (part == 0 ? stack.h_0 : stack.c_0) = is_batched ? state[part] : state[part].unsqueeze(1);
  }
  for (int64_t direction = 0; direction < directions(); ++direction) {
    stack.reverse.push_back(direction % stack.ways);
  }
  if (layer_.dropout > 0 && layer_.layers > 1) {
    stack.keep =
        input_
            .new_empty({layer_.layers - 1, steps_, batch_, stack.ways * shape_of_state(0).back()},
                       at::kBool)
            .bernoulli_(1 - layer_.dropout);
    stack.scales.assign(layer_.layers - 1, layer_.dropout < 1 ? 1 / (1 - layer_.dropout) : 0);
  }
  Results results = rnn::run(stack);
  if (transposes) results.output = results.output.transpose(0, 1);
  if (is_batched) return results;
  return Results{results.output.squeeze(1),
                 results.h_n.squeeze(1),
                 layer_.is_gru ? results.c_n : results.c_n.squeeze(1),
                 {}};
}

Results PlainCall::run_on_torch(at::TensorList weights, std::vector<at::Tensor> state) const {
  const bool is_unbatched = !batch_sizes_ && input_.dim() == 2;
  const int64_t batch_dim = layer_.batch_first ? 0 : 1;
  const at::Tensor input = is_unbatched ? input_.unsqueeze(batch_dim) : input_;
  if (is_unbatched) {
    for (at::Tensor& part : state) part = part.unsqueeze(1);
  }
  while (state.size() < (layer_.is_gru ? 1U : 2U)) {
    state.push_back(input_.new_zeros(shape_of_state(state.size())));
  }
  const auto call = [&](const auto& op, const auto& hx) {
    const PlainLayer& own = layer_;
    return batch_sizes_ ? op(input, *batch_sizes_, hx, weights, own.bias, own.layers, own.dropout,
                             own.training, own.bidirectional)
                        : op(input, hx, weights, own.bias, own.layers, own.dropout, own.training,
                             own.bidirectional, own.batch_first);
  };
  Results results;
  if (layer_.is_gru) {
    std::tie(results.output, results.h_n) =
        call([](const auto&... all) { return at::gru(all...); }, state[0]);
  } else {
    std::tie(results.output, results.h_n, results.c_n) =
        call([](const auto&... all) { return at::lstm(all...); }, state);
  }
  if (!is_unbatched) return results;
  return {results.output.squeeze(batch_dim),
          results.h_n.squeeze(1),
          layer_.is_gru ? results.c_n : results.c_n.squeeze(1),
          {}};
}

}  // namespace highway_ext::rnn
