#include "rnn/call.h"

#include <ATen/ops/empty.h>

#include <algorithm>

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
                       int64_t proj_size, int64_t ways, int64_t layers, int64_t dropped) {
  const auto element = static_cast<int64_t>(c10::elementSize(compute_type(dtype, on_cpu)));
  const int64_t padded = round_up(hidden, kAlignment);
  gates = cell.saved() * padded * element;
  cells = padded * static_cast<int64_t>(c10::elementSize(acc_type(dtype)));
  masked_h = round_up(proj_size, kAlignment) * element;
  output = round_up(ways * (proj_size > 0 ? proj_size : hidden), kFeatureAlignment) * element;
  total = layers * ways * (gates + cells + masked_h) +
          (layers - 1 + (cell.reads_output ? dropped : 0)) * output;
}

Call::Call(const Stack& stack)
    : stack(stack),
      sizes(check_stack(stack)),
      options(stack.input.options().dtype(compute_type(sizes.dtype, stack.input.is_cpu()))),
      dtype(dtype_of(options.dtype().toScalarType())),
      saved_bytes(sizes.cell, sizes.dtype, stack.input.is_cpu(), sizes.hidden, sizes.proj_size,
                  sizes.ways, sizes.layers, sizes.dropped),
      device_guard_(stack.input.device()),
      lengths_(contiguous(stack.lengths)),
      starts_(contiguous(stack.starts)),
      resets_(contiguous(stack.resets)),
      masks_(contiguous(stack.masks)) {
  input = readable(stack.input);
  for (auto next = stack.weights.begin(); next != stack.weights.end();) {
    const auto take = [&](bool present) { return present ? readable(*next++) : at::Tensor(); };
    parameters.push_back({take(true), take(true), take(stack.has_bias_ih), take(stack.has_bias_hh),
                          take(stack.has_weight_hr)});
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

at::Tensor Call::new_state(const OptionalTensor& given, int64_t size) const {
  at::Tensor state = empty({sizes.directions, sizes.batch, size});
  if (sizes.tokens > 0) return state;
  return given ? state.copy_(*given) : state.zero_();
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
              .proj_size = static_cast<int>(sizes.proj_size),
              .tokens = static_cast<int>(sizes.tokens),
              .token_stride = static_cast<int>(reverse ? -input.size(1) : input.size(1)),
              .lengths = static_cast<const int32_t*>(data_of(lengths_)),
              .starts = static_cast<const int32_t*>(data_of(starts_)),
              .mask = data_of(masks_, direction * sizes.batch * sizes.h_size)};
  layer.set_resets(static_cast<const uint8_t*>(data_of(resets_)));
  return layer;
}

Workload Call::workload(bool backward) const {
  const Layer layer = layer_of(0);
  const auto runs_alike = [&](int64_t reverse) { return (reverse != 0) == layer.reverse; };
  // A chunk of joined rows is no matrix. Going backward, a reset at the end of a chunk would be
  // lost, and a row that starts within one would hand on only a rounded c.
  const bool may_overlap =
      sizes.ways == 1 && sizes.proj_size == 0 && !layer.is_joined() &&
      !(layer.reverse && (layer.resets != nullptr || layer.lengths != nullptr)) &&
      std::all_of(stack.reverse.begin(), stack.reverse.end(), runs_alike);
  return {backward, layer, sizes.ways, may_overlap ? sizes.layers : 1, stack.follows_matmul};
}

Dropout Call::dropout_of(int64_t layer, const Chunk& chunk, const Matrix& from,
                         const Matrix& to) const {
  const at::Tensor& keep = stack.keep.value();
  const int64_t first = layer * keep.stride(0) + chunk.first_step * keep.stride(1);
  return {.from = chunk.of(from).part(0, sizes.width),
          .to = chunk.of(to).part(0, sizes.width),
          .keep = static_cast<const bool*>(data_of(keep, first)),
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

Matrix Call::saved_masked_h(const at::Tensor& saved, int64_t direction) const {
  if (sizes.proj_size == 0) return sizes.last_block_of(saved_gates(saved, direction));
  const int64_t before = sizes.directions * (saved_bytes.gates + saved_bytes.cells);
  return saved_part(saved, before + direction * saved_bytes.masked_h, sizes.h_padded, dtype);
}

Matrix Call::saved_output(const at::Tensor& saved, int64_t layer) const {
  const int64_t before =
      sizes.directions * (saved_bytes.gates + saved_bytes.cells + saved_bytes.masked_h);
  return saved_part(saved, before + layer * saved_bytes.output, sizes.padded_width(), dtype);
}

Matrix Call::saved_undropped(const at::Tensor& saved, int64_t layer) const {
  return saved_output(saved, sizes.layers - 1 + layer);
}

}  // namespace highway_ext::rnn
