// A layer with a proj_size is two cells, which take turns: its own, and a Projection.
//
// In such a layer's arguments, whatever has h's size has `proj_size` units, and that is the
// Projection's part: h_0 and h_n, the output, the mask, and their gradients. The layer's own cell
// has c and the gates. It saves its result m where another layer saves the masked h.
#pragma once

#include "rnn/args.h"
#include "rnn/cells/projection.h"

namespace highway_ext::rnn {

template <typename Args>
struct TwoCells {
  Args own;
  Args projection;
};

// The index of a Projection's CellKind.
inline constexpr int kProjectionIndex = -1;

// Returns the sizes of the layer's Projection.
inline Layer projection_of(Layer layer) {
  layer.cell = {Projection::shape(), kProjectionIndex};
  layer.hidden = layer.proj_size;
  layer.padded = round_up(layer.proj_size, kAlignment);
  layer.proj_size = 0;
  return layer;
}

// These take `unread`, [batch, hidden], for the state that the own cell writes in h's place.
// Without a proj_size, the own cell has all of the arguments.
TwoCells<ForwardArgs> share_out(const ForwardArgs& args, void* unread);
TwoCells<BackwardArgs> share_out(const BackwardArgs& args, void* unread);

}  // namespace highway_ext::rnn
