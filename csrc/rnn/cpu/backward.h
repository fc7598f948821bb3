// The backward recurrence. A tile multiplies the gate gradients of its rows' next step by its slice
// of the weights. That gives the gradient of h, which it backpropagates through the cell.
//
// The product reads grad_gates itself, and the gradient of c is kept in grad_c_0 throughout, or
// in grad_h_0 if the cell has no memory. So there is no other state. Step -1 has no cell, and its
// gradient of h is grad_h_0.
#pragma once

#include <algorithm>
#include <cstdint>

#include "rnn/args.h"
#include "rnn/cpu/activations.h"
#include "rnn/cpu/product.h"
#include "rnn/cpu/schedule.h"
#include "rnn/cpu/simd.h"
#include "rnn/cpu/table.h"

namespace highway_ext::rnn::cpu {

template <typename Config>
class Backward {
  using Scalar = typename Config::Scalar;
  using Vector = typename Config::Vector;
  using Product = RecurrentProduct<Config>;
  using Cell = typename Config::Cell;
  static constexpr CellShape kShape = Config::kShape;
  static constexpr int kGates = kShape.gates;
  static constexpr int kBlocks = kShape.blocks;

 public:
  explicit Backward(const BackwardArgs& args)
      : layer_(args.layer),
        grad_output_(args.grad_output),
        mask_(layer_.mask, layer_.hidden),
        gates_(args.gates, layer_.padded, kShape.saved()),
        cells_(args.cells, layer_.padded),
        output_(Table<const Scalar>(args.output.data, layer_.hidden)
                    .with_row_stride(args.output.token_stride)),
        grad_h_n_(args.grad_h_n, layer_.hidden),
        grad_c_n_(args.grad_c_n, layer_.hidden),
        grad_gates_(args.grad_gates, layer_.padded, kBlocks),
        grad_h_0_(args.grad_h_0, layer_.hidden),
        grad_c_(kShape.has_memory ? args.grad_c_0 : args.grad_h_0, layer_.hidden),
        product_(layer_, Pass::kBackward) {}

  void run() const {
    const int64_t steps_to_clear = layer_.has_padding() ? layer_.steps : 0;
    for_each_row(layer_, (steps_to_clear * kBlocks + 1) * layer_.hidden,
                 [&](int row) { start_row(row); });
    for_each_tile(layer_, Pass::kBackward, {Config::kTileRows, Config::kSliceUnits},
                  [&](const Tile& tile) { Config::Target::run(*this, tile); });
  }

  HIGHWAY_INLINE void operator()(const Tile& tile) const {
    const Slice<Config> slice(layer_, tile.slice);
    // Rows at their last token have no next step. They are the shortest, so they come last.
    typename Product::Operands operands{{}, /*gate_stride=*/layer_.padded, /*count=*/0, tile.slice};
    for (int i = 0; i < tile.count; ++i) {
      const int row = tile.rows[i];
      if (tile.step + 1 < layer_.length_of(row)) {
        operands.rows[operands.count++] = grad_gates_(token_of(row, tile.step + 1));
      }
      if (tile.step >= 0) prefetch(token_of(row, tile.step), slice);
    }
    typename Product::Sums sums;
    product_.multiply(operands, sums);
    for (int i = 0; i < tile.count; ++i) {
      const int row = tile.rows[i];
      const Sequence sequence = layer_.sequence_of(row);
      const bool is_cut = tile.step >= 0 ? layer_.cut_after(sequence, tile.step) != 0
                                         : layer_.drops_initial_state(sequence);
      for (int offset = 0; offset < slice.width; offset += Config::kLanes) {
        const Units<Config> units(layer_, slice.first + offset);
        Vector grad_h{};
        if (is_cut) {
          units.store(grad_c_(row), Vector{});
        } else if (i < operands.count) {
          for (int gate = 0; gate < kGates; ++gate) grad_h += sums.at(i, gate, offset);
          if (mask_) grad_h *= units.load(mask_(row));
        } else if (grad_h_n_) {
          grad_h = units.load(grad_h_n_(row));
        }
        if (tile.step >= 0) {
          backpropagate(row, token_of(row, tile.step), units, grad_h);
        } else {
          if (!kShape.has_memory) grad_h += units.load(grad_c_(row));
          units.store(grad_h_0_(row), grad_h);
        }
      }
    }
  }

 private:
  HIGHWAY_INLINE int token_of(int row, int step) const {
    return layer_.token_of(layer_.sequence_of(row), step);
  }

  HIGHWAY_INLINE const Scalar* grad_output_of(int token) const {
    return static_cast<const Scalar*>(grad_output_.data) + token * grad_output_.token_stride;
  }

  void start_row(int row) const {
    grad_c_.copy_row(row, grad_c_n_);
    if (!layer_.has_padding()) return;
    for (int step = layer_.length_of(row); step < layer_.steps; ++step) {
      for (int gate = 0; gate < kBlocks; ++gate) {
        grad_gates_.clear(layer_.padding_of(row, step), gate);
      }
    }
  }

  HIGHWAY_INLINE void prefetch(int token, const Slice<Config>& slice) const {
    for (int gate = 0; gate < kShape.kept; ++gate) slice.prefetch(gates_(token, gate));
    for (int gate = 0; gate < kBlocks; ++gate) {
      slice.prefetch(grad_gates_(token, gate));
    }
    slice.prefetch(cells_(token));
    if (kShape.reads_output) slice.prefetch(output_(token));
    if (grad_output_.data != nullptr) {
      slice.prefetch(grad_output_of(token), grad_output_.unit_stride);
    }
  }

  HIGHWAY_INLINE void backpropagate(int row, int token, const Units<Config>& units,
                                    Vector grad_h) const {
    if (grad_output_.data != nullptr) {
      grad_h += units.load(grad_output_of(token), grad_output_.unit_stride);
    }
    Vector kept[kShape.kept];
    for (int i = 0; i < kShape.kept; ++i) kept[i] = units.load_padded(gates_(token, i));
    const Vector h = kShape.reads_output ? units.load(output_(token)) : Vector{};
    const auto slopes =
        Cell::template slopes<Activations<Config>>(kept, units.load_padded(cells_(token)), h);
    Vector grad_c = units.load(grad_c_(row));
    Vector grad_z[kBlocks];
    Cell::step_back(slopes, grad_h, grad_c, grad_z);

    units.store(grad_c_(row), grad_c);
    for (int gate = 0; gate < kBlocks; ++gate) {
      units.store_padded(grad_gates_(token, gate), grad_z[gate]);
    }
  }

  Layer layer_;
  StridedMatrix grad_output_;
  Table<const Scalar> mask_, gates_, cells_, output_, grad_h_n_, grad_c_n_;
  Table<Scalar> grad_gates_, grad_h_0_, grad_c_;
  Product product_;
};

}  // namespace highway_ext::rnn::cpu
