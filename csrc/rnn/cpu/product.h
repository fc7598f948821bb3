// The recurrent matrix product for one tile, which is a few batch rows by a slice of hidden units.
//
// weight_hh is packed into a [hidden, kSliceUnits] panel for each slice and gate, so a tile reads
// its weights in order and holds its sums in registers. Both passes compute one product for each
// gate. The forward pass multiplies h by the gate's transposed weights, and the backward pass
// multiplies the gate's gradient by its weights. Every sum adds its terms in the same order,
// whatever the height of its tile.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/cpu/runtime.h"
#include "common/portable.h"
#include "rnn/args.h"
#include "rnn/cpu/schedule.h"
#include "rnn/cpu/simd.h"
#include "rnn/cpu/table.h"

namespace highway_ext::rnn::cpu {

template <typename Config>
class RecurrentProduct {
  using Scalar = typename Config::Scalar;
  using Vector = typename Config::Vector;
  static constexpr int kGates = Config::kShape.gates;
  static constexpr int kSliceUnits = Config::kSliceUnits;
  static constexpr int kSliceVectors = Config::kSliceVectors;

 public:
  struct Operands {
    const Scalar* rows[Config::kTileRows];  // [hidden] each, for the first gate
    int64_t gate_stride;                    // from there to the next gate's
    int count;                              // of rows; may be zero
    int slice;
  };

  struct Sums {
    alignas(sizeof(Vector)) Scalar values[Config::kTileRows][kGates][kSliceUnits];

    // `offset` counts units from the start of the slice.
    HIGHWAY_INLINE Vector at(int row, int gate, int offset) const {
      return load_vector<Vector>(&values[row][gate][offset]);
    }
  };

  RecurrentProduct(const Layer& layer, Pass pass)
      : hidden_(layer.hidden), panels_(slices(), hidden_ * kSliceUnits, kGates) {
    const Table<const Scalar> weights(layer.weight_hh, hidden_ * hidden_);
    const int64_t grain = grain_for(kGates * hidden_ * kSliceUnits);
    parallel_for(0, slices(), grain, [&](int64_t begin, int64_t end) {
      for (int64_t slice = begin; slice < end; ++slice) {
        for (int gate = 0; gate < kGates; ++gate) {
          pack(weights(Config::kShape.gate_of(gate)), pass, slice * kSliceUnits,
               panels_(slice, gate));
        }
      }
    });
  }

  void multiply(const Operands& operands, Sums& sums) const {
    Config::Target::run(*this, operands, sums);
  }

  HIGHWAY_INLINE void operator()(const Operands& operands, Sums& sums) const {
    dispatch_height<Config::kTileRows>(operands, sums);
  }

 private:
  int64_t slices() const { return ceil_div(hidden_, kSliceUnits); }

  void pack(const Scalar* weights, Pass pass, int64_t first_unit, Scalar* panel) const {
    const int64_t unit_stride = pass == Pass::kForward ? hidden_ : 1;
    const int64_t term_stride = pass == Pass::kForward ? 1 : hidden_;
    const int64_t units = std::min<int64_t>(hidden_ - first_unit, kSliceUnits);
    if (units < kSliceUnits) std::fill_n(panel, hidden_ * kSliceUnits, Scalar{0});
    for (int64_t term = 0; term < hidden_; ++term, panel += kSliceUnits) {
      const Scalar* source = weights + first_unit * unit_stride + term * term_stride;
      for (int64_t unit = 0; unit < units; ++unit) panel[unit] = source[unit * unit_stride];
    }
  }

  template <int kRows>
  HIGHWAY_INLINE void dispatch_height(const Operands& operands, Sums& sums) const {
    if constexpr (kRows > 0) {
      if (operands.count < kRows) return dispatch_height<kRows - 1>(operands, sums);
      // A short tile has too few sums to hide an FMA's latency, so it does several gates at once.
      constexpr int kTogether = std::min(Config::kTileRows / kRows, kGates);
      constexpr int kLeft = kGates % kTogether;
      for (int gate = 0; gate < kGates - kLeft; gate += kTogether) {
        accumulate<kRows, kTogether>(operands, gate, sums);
      }
      if constexpr (kLeft > 0) accumulate<kRows, kLeft>(operands, kGates - kLeft, sums);
    }
  }

  template <int kRows, int kPanels>
  HIGHWAY_INLINE void accumulate(const Operands& operands, int first_gate, Sums& sums) const {
    Vector partial[kPanels][kRows][kSliceVectors] = {};
    for (int64_t term = 0; term < hidden_; ++term) {
#pragma GCC unroll 8
      for (int panel = 0; panel < kPanels; ++panel) {
        const int gate = first_gate + panel;
        const Scalar* weights = panels_(operands.slice, gate) + term * kSliceUnits;
#pragma GCC unroll 8
        for (int row = 0; row < kRows; ++row) {
          const Scalar factor = operands.rows[row][gate * operands.gate_stride + term];
          for (int v = 0; v < kSliceVectors; ++v) {
            partial[panel][row][v] += factor * load_vector<Vector>(weights + v * Config::kLanes);
          }
        }
      }
    }
#pragma GCC unroll 8
    for (int panel = 0; panel < kPanels; ++panel) {
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) {
        for (int v = 0; v < kSliceVectors; ++v) {
          store_vector(&sums.values[row][first_gate + panel][v * Config::kLanes],
                       partial[panel][row][v]);
        }
      }
    }
  }

  int64_t hidden_;
  Scratch<Scalar> panels_;  // [slices, gates, hidden * kSliceUnits]
};

}  // namespace highway_ext::rnn::cpu
