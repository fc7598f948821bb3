#include "rnn/cuda/workspace.h"

namespace highway_ext::rnn::cuda {
namespace {

// Each slot has two buffers.
size_t buffer_count(const Plan& plan, const ExchangePlan& exchange) {
  return size_t{2} * plan.replicas * plan.tiles * exchange.count;
}

size_t exchange_bytes(const Plan& plan) {
  return buffer_count(plan, plan.operand_exchange) * plan.operand_exchange.bytes +
         buffer_count(plan, plan.partial_exchange) * plan.partial_exchange.bytes;
}

size_t counter_bytes(const Plan& plan) {
  return (buffer_count(plan, plan.operand_exchange) + buffer_count(plan, plan.partial_exchange)) *
         kCounterBytes;
}

}  // namespace

size_t workspace_bytes(const Layer& layer, const Plan& plan) {
  const FragmentShape shape = fragment_shape(Pass::kForward, layer);
  return counter_bytes(plan) + exchange_bytes(plan) +
         size_t{kFragmentBytes} * shape.height * shape.slices;
}

Workspace workspace_in(std::byte* memory, const Plan& plan) {
  std::byte* exchange = memory + counter_bytes(plan);
  return {memory, exchange, exchange + exchange_bytes(plan)};
}

Packing packing_for(Pass pass, const Layer& layer, const Plan& plan, const Matrix& weight_hh,
                    const Workspace& workspace) {
  // The bulk path's last stage may have slices that no block writes, and its flags must start at 0.
  const std::byte* end = plan.path == Path::kBulk ? workspace.fragments : workspace.exchange;
  return {.weight_hh = weight_hh.data,
          .row_stride = weight_hh.row_stride,
          .column_stride = weight_hh.column_stride,
          .fragments = workspace.fragments,
          .zeroed = workspace.counters,
          .zeroed_vectors = static_cast<uint32_t>((end - workspace.counters) / 16),
          .shape = fragment_shape(pass, layer),
          .hidden = layer.hidden,
          .dtype = weight_hh.dtype,
          .pass = pass,
          .path = plan.path,
          .cell = layer.cell};
}

}  // namespace highway_ext::rnn::cuda
