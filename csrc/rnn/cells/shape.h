// How a cell's vectors are laid out. Each cell's traits struct has one of these.
#pragma once

#include <cstdint>

#include "common/portable.h"

namespace highway_ext::rnn {

// A cell's pre-activations are a row of *blocks*, each as long as the hidden state. The first
// `gates` have recurrent weights and the last `projections` have input weights, so that either
// range is one matrix for cuBLAS.
struct CellShape {
  uint8_t blocks;
  uint8_t gates;
  uint8_t projections;
  uint8_t rotation;   // the block that holds the first of weight_hh's
  uint8_t kept;       // the blocks whose activated values the backward pass reads
  bool has_memory;    // whether the state has a c. If not, a step carries h itself in c's place.
  bool reads_output;  // whether the backward pass reads h

  HIGHWAY_INLINE constexpr int first_projection() const { return blocks - projections; }
  // A step saves its kept blocks, and then the masked h that it was given.
  HIGHWAY_INLINE constexpr int saved() const { return kept + 1; }
  // Returns which of weight_hh's and bias_hh's blocks belongs to one of the first `gates`.
  HIGHWAY_INLINE constexpr int gate_of(int block) const {
    return (block + gates - rotation) % gates;
  }
};

}  // namespace highway_ext::rnn
