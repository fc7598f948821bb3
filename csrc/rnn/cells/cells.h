// The list of cells. Each is a struct of traits, written once for the CPU and the GPU:
//
//   shape()                                 its CellShape
//   advance(z, c)                           activates the blocks `z` in place, updates c, returns h
//   slopes(kept, previous_c, h)             a step's partial derivatives. They need saved values
//                                           alone, so a kernel finds them while it waits for
//                                           grad_h.
//   step_back(slopes, grad_h, grad_c, out)  gives the blocks' gradients, and moves grad_c back
//
// `Real` is a scalar or a SIMD vector, and `Math` supplies its sigmoid and tanh.
#pragma once

#include <optional>
#include <string_view>
#include <tuple>

#include "rnn/cells/gru.h"
#include "rnn/cells/highway.h"
#include "rnn/cells/lstm.h"

namespace highway_ext::rnn {

using Cells = std::tuple<Lstm, Highway, Gru>;

// One of the cells, as a run-time value.
struct CellKind : CellShape {
  int index;  // in Cells
};

// Calls `function` with a value of the cell's traits.
template <int kIndex = 0, typename Function>
void with_traits(const CellKind& cell, Function function) {
  if constexpr (kIndex < std::tuple_size_v<Cells>) {
    if (cell.index != kIndex) return with_traits<kIndex + 1>(cell, function);
    function(std::tuple_element_t<kIndex, Cells>{});
  }
}

template <int kIndex = 0>
std::optional<CellKind> cell_named(std::string_view name) {
  if constexpr (kIndex < std::tuple_size_v<Cells>) {
    using Cell = std::tuple_element_t<kIndex, Cells>;
    return name == Cell::kName ? CellKind{Cell::shape(), kIndex} : cell_named<kIndex + 1>(name);
  } else {
    return std::nullopt;
  }
}

}  // namespace highway_ext::rnn
