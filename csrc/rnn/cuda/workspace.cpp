#include "rnn/cuda/workspace.h"

namespace highway_ext::rnn::cuda {
namespace {

// Each slot has two buffers.
int64_t buffer_count(const Plan& plan, const ExchangePlan& exchange) {
  return int64_t{2} * plan.replicas * plan.tiles * exchange.count;
}

int64_t counter_bytes(const Plan& plan) {
  return (buffer_count(plan, plan.operand_exchange) + buffer_count(plan, plan.partial_exchange)) *
         kCounterBytes;
}

}  // namespace

int64_t exchange_bytes(const Plan& plan) {
  return counter_bytes(plan) +
         buffer_count(plan, plan.operand_exchange) * plan.operand_exchange.bytes +
         buffer_count(plan, plan.partial_exchange) * plan.partial_exchange.bytes;
}

int64_t fragment_bytes(const Layer& layer) {
  const FragmentShape shape = fragment_shape(Pass::kForward, layer);
  return int64_t{kFragmentBytes} * shape.height * shape.slices;
}

Workspace workspace_in(std::byte* exchange, std::byte* fragments, const Plan& plan) {
  return {exchange, exchange + counter_bytes(plan), fragments};
}

Packing packing_for(Pass pass, const Layer& layer, const Plan& plan, const Matrix& weight_hh,
                    const Workspace& workspace) {
  return {.weight_hh = weight_hh.data,
          .row_stride = weight_hh.row_stride,
          .column_stride = weight_hh.column_stride,
          .fragments = workspace.fragments,
          .zeroed = workspace.counters,
          .zeroed_vectors = static_cast<uint32_t>(exchange_bytes(plan) / 16),
          .shape = fragment_shape(pass, layer),
          .hidden = layer.hidden,
          .dtype = weight_hh.dtype,
          .pass = pass,
          .path = plan.path,
          .cell = layer.cell};
}

}  // namespace highway_ext::rnn::cuda
