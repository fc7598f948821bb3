#include "rnn/cuda/workspace.h"

#include "rnn/cuda/tiled_workspace.h"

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

int64_t exchange_bytes(const Plan& plan, const Layer& layer) {
  if (plan.path == Path::kTiled) return TiledLayout(plan, layer).exchange_bytes;
  return counter_bytes(plan) +
         buffer_count(plan, plan.operand_exchange) * plan.operand_exchange.bytes +
         buffer_count(plan, plan.partial_exchange) * plan.partial_exchange.bytes;
}

int64_t packed_bytes(const Plan& plan, const Layer& layer) {
  if (plan.path == Path::kTiled) return TiledLayout(plan, layer).packed_bytes;
  const FragmentShape shape = fragment_shape(Pass::kForward, layer);
  return int64_t{kFragmentBytes} * shape.height * shape.slices;
}

Workspace workspace_in(std::byte* exchange, std::byte* packed, const Plan& plan) {
  return {exchange, exchange + counter_bytes(plan), packed};
}

void add_weight_jobs(Pass pass, const Layer& layer, const Plan& plan,
                     const RecurrentWeights& weights, const Workspace& workspace,
                     WeightJobs& jobs) {
  const Matrix& weight_hh = weights.weight_hh;
  const bool is_tiled = plan.path == Path::kTiled;
  const int64_t zeroed =
      is_tiled ? TiledLayout(plan, layer).zeroed_bytes : exchange_bytes(plan, layer);
  jobs.packings.push_back({.weight_hh = weight_hh.data,
                           .row_stride = weight_hh.row_stride,
                           .column_stride = weight_hh.column_stride,
                           .fragments = workspace.packed,
                           .zeroed = workspace.counters,
                           .zeroed_vectors = static_cast<uint32_t>(zeroed / 16),
                           .shape = is_tiled ? FragmentShape{0, 0} : fragment_shape(pass, layer),
                           .hidden = layer.hidden,
                           .dtype = weight_hh.dtype,
                           .pass = pass,
                           .path = plan.path,
                           .cell = layer.cell,
                           .is_split = plan.is_split});
  if (is_tiled) add_tilings(pass, layer, plan, weights, workspace, jobs.tilings);
}

}  // namespace highway_ext::rnn::cuda
