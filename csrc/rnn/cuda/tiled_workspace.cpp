#include "rnn/cuda/tiled_workspace.h"

#include <utility>

namespace highway_ext::rnn::cuda {
namespace {

int64_t take(int64_t& used, int64_t bytes) {
  return std::exchange(used, used + round_up(bytes, kCounterBytes));
}

int64_t split_tiles(const Plan& plan, const TiledProduct& product) {
  return product.splits > 1 ? int64_t{plan.tiles} * product.column_tiles : 0;
}

}  // namespace

TiledLayout::TiledLayout(const Plan& plan, const Layer& layer) : plan_(plan), layer_(layer) {
  take(exchange_bytes, int64_t{plan.tiles} * kCounterBytes);
  for (int phase = 0; phase < 2; ++phase) {
    const TiledProduct& product = plan.products[product_in(phase)];
    tile_counters_.at(phase) = take(exchange_bytes, split_tiles(plan, product) * kCounterBytes);
    operands_.at(phase) =
        take(exchange_bytes, int64_t{plan.tiles} * product.panels * plan.rows * kPanelBytes);
  }
  zeroed_bytes = exchange_bytes;
  for (int index = 0; index < 2; ++index) {
    const TiledProduct& product = plan.products[index];
    const int64_t columns = product.columns;
    partials_.at(index) =
        take(exchange_bytes, split_tiles(plan, product) * product.splits * plan.rows * columns * 4);
    weights.at(index) =
        take(packed_bytes, columns * product.column_tiles * product.panels * kPanelBytes);
  }
  const int64_t state = int64_t{layer.batch} * layer.padded * 4;
  carried_ = take(exchange_bytes, state);
  unread_ = take(exchange_bytes, layer.proj_size > 0 ? state : 0);
}

TiledLaunch TiledLayout::launch(const Workspace& workspace, bool takes_last_round) const {
  std::byte* const exchange = workspace.counters;
  const auto phase = [&](int parity) -> TiledPhase {
    const int index = product_in(parity);
    const TiledProduct& product = plan_.products[index];
    return {product,
            Divisor(product.splits),
            Divisor(product.band * product.column_tiles),
            workspace.packed + weights.at(index),
            exchange + operands_.at(parity),
            exchange + partials_.at(index),
            exchange + tile_counters_.at(parity)};
  };
  return {{phase(0), phase(1)},
          exchange,
          exchange + carried_,
          exchange + unread_,
          layer_.steps * (layer_.proj_size > 0 ? 2 : 1) + (takes_last_round ? 1 : 0)};
}

void add_tilings(Pass pass, const Layer& layer, const Plan& plan, const RecurrentWeights& weights,
                 const Workspace& workspace, std::vector<Tiling>& tilings) {
  const TiledLayout layout(plan, layer);
  const bool forward = pass == Pass::kForward, has_projection = layer.proj_size > 0;
  const auto add = [&](int index, const Matrix& weight, uint8_t gates) {
    const TiledProduct& product = plan.products[index];
    const Matrix gate = weight.row_range(0, weight.rows / gates);
    const Matrix units_by_terms = forward ? gate : gate.transposed();
    tilings.push_back({.weight = weight.data,
                       .tiles = workspace.packed + layout.weights.at(index),
                       .gate_stride = gates > 1 ? gate.rows * weight.row_stride : 0,
                       .unit_stride = units_by_terms.row_stride,
                       .term_stride = units_by_terms.column_stride,
                       .all_units = static_cast<int>(units_by_terms.rows),
                       .terms = static_cast<int>(units_by_terms.columns),
                       .units = product.units,
                       .columns = product.columns,
                       .column_tiles = product.column_tiles,
                       .panels = product.panels,
                       .term_gates = forward ? uint8_t{1} : gates,
                       .dtype = weight.dtype,
                       .cell = layer.cell});
  };
  // In the backward pass, each cell's sums come through the other's weights.
  const int of_weight_hh = has_projection && !forward ? 1 : 0;
  add(of_weight_hh, weights.weight_hh, layer.cell.gates);
  if (has_projection) add(1 - of_weight_hh, weights.weight_hr, 1);
}

}  // namespace highway_ext::rnn::cuda
