// The forward recurrence. A tile multiplies its rows' masked h by its slice of the weights, and
// applies the cell to the sums while they are still in L1.
//
// c is kept in c_n throughout, or in h_n if the cell has no memory. The masked h is double-buffered
// by the step's parity, since one slice writes the next step's values while another still reads
// this step's.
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
class Forward {
  using Scalar = typename Config::Scalar;
  using Vector = typename Config::Vector;
  using Product = RecurrentProduct<Config>;
  static constexpr CellShape kShape = Config::kShape;
  static constexpr int kGates = kShape.gates;
  static constexpr int kMaskedH = kShape.kept;

 public:
  explicit Forward(const ForwardArgs& args)
      : layer_(args.layer),
        mask_(layer_.mask, layer_.hidden),
        h_0_(args.h_0, layer_.hidden),
        c_0_(kShape.has_memory ? args.c_0 : args.h_0, layer_.hidden),
        gates_(args.gates, layer_.padded, kShape.saved()),
        cells_(args.cells, layer_.padded),
        output_(Table<Scalar>(args.output, layer_.hidden).with_row_stride(args.output_stride)),
        h_n_(args.h_n, layer_.hidden),
        c_(kShape.has_memory ? args.c_n : args.h_n, layer_.hidden),
        masked_h_(layer_.batch, layer_.padded, 2),
        bias_(kShape.blocks, layer_.padded),
        product_(layer_, Pass::kForward) {
    for (int block = 0; block < kShape.blocks; ++block) {
      bias_.clear(block);
      const int projection = block - kShape.first_projection();
      if (projection >= 0) add_bias(block, args.bias_ih, projection);
      if (block < kGates) add_bias(block, args.bias_hh, kShape.gate_of(block));
    }
  }

  void run() const {
    const int64_t steps_to_clear = layer_.has_padding() ? layer_.steps : 0;
    for_each_row(layer_, (steps_to_clear + 1) * layer_.hidden, [&](int row) { start_row(row); });
    for_each_tile(layer_, Pass::kForward, {Config::kTileRows, Config::kSliceUnits},
                  [&](const Tile& tile) { Config::Target::run(*this, tile); });
  }

  HIGHWAY_INLINE void operator()(const Tile& tile) const {
    const Slice<Config> slice(layer_, tile.slice);
    typename Product::Operands operands{{}, /*gate_stride=*/0, tile.count, tile.slice};
    for (int i = 0; i < tile.count; ++i) {
      operands.rows[i] = masked_h_(tile.rows[i], tile.step % 2);
      prefetch(tile.rows[i], tile.step, slice);
    }
    typename Product::Sums sums;
    product_.multiply(operands, sums);
    for (int i = 0; i < tile.count; ++i) {
      for (int offset = 0; offset < slice.width; offset += Config::kLanes) {
        Vector recurrent[kGates];
        for (int gate = 0; gate < kGates; ++gate) recurrent[gate] = sums.at(i, gate, offset);
        apply_cell(tile.rows[i], tile.step, {layer_, slice.first + offset}, recurrent);
      }
    }
  }

 private:
  bool saving() const { return static_cast<bool>(cells_); }

  void add_bias(int block, const void* bias, int index) const {
    if (bias == nullptr) return;
    const Table<const Scalar> values(bias, layer_.hidden);
    for (int unit = 0; unit < layer_.hidden; ++unit) bias_(block)[unit] += values(index)[unit];
  }

  void start_row(int row) const {
    h_n_.copy_row(row, h_0_);
    c_.copy_row(row, c_0_);
    if (layer_.drops_initial_state(layer_.sequence_of(row))) h_n_.clear(row), c_.clear(row);
    for (int unit = 0; unit < layer_.hidden; ++unit) {
      masked_h_(row)[unit] = mask_ ? mask_(row)[unit] * h_n_(row)[unit] : h_n_(row)[unit];
    }
    if (!layer_.has_padding()) return;
    for (int step = layer_.length_of(row); step < layer_.steps; ++step) {
      const int token = layer_.padding_of(row, step);
      output_.clear(token);
      if (saving()) gates_.clear(token, kMaskedH);
    }
  }

  HIGHWAY_INLINE void prefetch(int row, int step, const Slice<Config>& slice) const {
    const int token = layer_.token_of(layer_.sequence_of(row), step);
    for (int block = 0; block < kShape.blocks; ++block) slice.prefetch(gates_(token, block));
    slice.prefetch(output_(token));
    if (saving()) slice.prefetch(cells_(token));
  }

  HIGHWAY_INLINE void apply_cell(int row, int step, const Units<Config>& units,
                                 const Vector (&recurrent)[kGates]) const {
    const Sequence sequence = layer_.sequence_of(row);
    const int token = layer_.token_of(sequence, step);
    Vector z[kShape.blocks];
    for (int block = 0; block < kShape.blocks; ++block) {
      z[block] = units.load_padded(bias_(block));
      if (block >= kShape.first_projection()) z[block] += units.load_padded(gates_(token, block));
      if (block < kGates) z[block] += recurrent[block];
    }
    const Vector previous_c = units.load(c_(row));
    Vector c = previous_c;
    const Vector h = Config::Cell::template advance<Activations<Config>>(z, c);
    Vector operand = mask_ ? units.load(mask_(row)) * h : h;
    if (layer_.cut_after(sequence, step) != 0) c = operand = Vector{};

    units.store(c_(row), c);
    units.store(output_(token), h);
    units.store(masked_h_(row, (step + 1) % 2), operand);
    if (step == sequence.length - 1) units.store(h_n_(row), h);
    if (saving()) {
      for (int block = 0; block < kShape.kept; ++block) {
        units.store_padded(gates_(token, block), z[block]);
      }
      units.store_padded(gates_(token, kMaskedH), units.load(masked_h_(row, step % 2)));
      units.store_padded(cells_(token), previous_c);
    }
  }

  Layer layer_;
  Table<const Scalar> mask_, h_0_, c_0_;
  Table<Scalar> gates_, cells_, output_, h_n_, c_;
  Scratch<Scalar> masked_h_;  // [batch, 2, padded]
  Scratch<Scalar> bias_;      // [blocks, padded]: both biases, summed
  Product product_;
};

}  // namespace highway_ext::rnn::cpu
