#include "rnn/call.h"

#include <ATen/ops/empty.h>

namespace highway_ext::rnn {
namespace {

// Most CPUs have no 16-bit arithmetic, and ATen's products emulate it slowly.
at::ScalarType compute_type(at::ScalarType dtype, bool on_cpu) {
  return on_cpu ? acc_type(dtype) : dtype;
}

at::Tensor contiguous(const OptionalTensor& tensor) {
  return tensor ? tensor->contiguous() : at::Tensor();
}

const void* data_of(const at::Tensor& tensor, int64_t offset = 0) {
  return tensor.defined() ? bytes_of(tensor) + offset * tensor.element_size() : nullptr;
}

}  // namespace

SavedBytes::SavedBytes(const CellShape& cell, at::ScalarType dtype, bool on_cpu, int64_t hidden,
                       int64_t ways, int64_t layers, int64_t dropped) {
  const auto element = static_cast<int64_t>(c10::elementSize(compute_type(dtype, on_cpu)));
  const int64_t padded = round_up(hidden, kAlignment);
  gates = cell.saved() * padded * element;
  cells = padded * static_cast<int64_t>(c10::elementSize(acc_type(dtype)));
  output = round_up(ways * hidden, kFeatureAlignment) * element;
  total =
      layers * ways * (gates + cells) + (layers - 1 + (cell.reads_output ? dropped : 0)) * output;
}

Call::Call(const Stack& stack)
    : stack(stack),
      sizes(check_stack(stack)),
      options(stack.input.options().dtype(compute_type(sizes.dtype, stack.input.is_cpu()))),
      dtype(dtype_of(options.dtype().toScalarType())),
      saved_bytes(sizes.cell, sizes.dtype, stack.input.is_cpu(), sizes.hidden, sizes.ways,
                  sizes.layers, sizes.dropped),
      device_guard_(stack.input.device()),
      lengths_(contiguous(stack.lengths)),
      starts_(contiguous(stack.starts)),
      resets_(contiguous(stack.resets)),
      masks_(contiguous(stack.masks)) {
  input = readable(stack.input);
  for (auto next = stack.weights.begin(); next != stack.weights.end();) {
    const auto take = [&](bool present) { return present ? readable(*next++) : at::Tensor(); };
    parameters.push_back(
        {take(true), take(true), take(stack.has_bias_ih), take(stack.has_bias_hh)});
  }
}

at::Tensor Call::readable(const OptionalTensor& tensor) const {
  if (!tensor) return {};
  const bool is_cast_by_jobs = tensor->is_cuda() && tensor->dtype() == at::kFloat;
  if (is_cast_by_jobs || (tensor->dtype() == sizes.dtype && options.dtype() == sizes.dtype)) {
    return *tensor;
  }
  return tensor->to(sizes.dtype).to(options);
}

at::Tensor Call::empty(at::IntArrayRef shape) const { return at::empty(shape, options); }

at::Tensor Call::carried_over(const OptionalTensor& state) const {
  const at::Tensor carried = empty({sizes.directions, sizes.batch, sizes.hidden});
  return state ? carried.copy_(*state) : carried.zero_();
}

Layer Call::layer_of(int64_t direction) const {
  const bool reverse = stack.reverse[direction] != 0;
  Layer layer{.dtype = dtype,
              .cell = sizes.cell,
              .reverse = reverse,
              .steps = static_cast<int>(sizes.steps),
              .batch = static_cast<int>(sizes.batch),
              .features = static_cast<int>(
                  std::max(sizes.features_of(0), sizes.features_of(sizes.layers - 1))),
              .hidden = static_cast<int>(sizes.hidden),
              .padded = static_cast<int>(sizes.padded),
              .tokens = static_cast<int>(sizes.tokens),
              .token_stride = static_cast<int>(reverse ? -input.size(1) : input.size(1)),
              .lengths = static_cast<const int32_t*>(data_of(lengths_)),
              .starts = static_cast<const int32_t*>(data_of(starts_)),
              .mask = data_of(masks_, direction * sizes.batch * sizes.hidden)};
  layer.set_resets(static_cast<const uint8_t*>(data_of(resets_)));
  return layer;
}

Dropout Call::dropout_of(int64_t layer, const Matrix& from, const Matrix& to) const {
  const at::Tensor& keep = stack.keep.value();
  return {.from = from.part(0, sizes.width),
          .to = to.part(0, sizes.width),
          .keep = static_cast<const bool*>(data_of(keep, layer * keep.stride(0))),
          .keep_strides = {keep.stride(1), keep.stride(2), keep.stride(3)},
          .batch = static_cast<int>(input.size(1)),
          .scale = stack.scales[layer]};
}

bool Call::saves_undropped(int64_t layer) const {
  return sizes.cell.reads_output && layer < sizes.dropped;
}

// `offset` counts bytes for each token.
Matrix Call::saved_part(const at::Tensor& saved, int64_t offset, int64_t columns,
                        Dtype type) const {
  return {bytes_of(saved) + offset * sizes.tokens, type, sizes.tokens, columns, columns};
}

Matrix Call::saved_gates(const at::Tensor& saved, int64_t direction) const {
  return saved_part(saved, direction * saved_bytes.gates, sizes.cell.saved() * sizes.padded, dtype);
}

Matrix Call::saved_cells(const at::Tensor& saved, int64_t direction) const {
  return saved_part(saved, sizes.directions * saved_bytes.gates + direction * saved_bytes.cells,
                    sizes.padded, dtype_of(acc_type(sizes.dtype)));
}

Matrix Call::saved_output(const at::Tensor& saved, int64_t layer) const {
  const int64_t before = sizes.directions * (saved_bytes.gates + saved_bytes.cells);
  return saved_part(saved, before + layer * saved_bytes.output, sizes.padded_width(), dtype);
}

Matrix Call::saved_undropped(const at::Tensor& saved, int64_t layer) const {
  return saved_output(saved, sizes.layers - 1 + layer);
}

}  // namespace highway_ext::rnn
