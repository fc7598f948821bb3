// The state that one chunk of a wavefront hands to the next, or its gradient.
#pragma once

#include "rnn/checks.h"
#include "rnn/scratch.h"
#include "rnn/wavefront.h"

namespace highway_ext::rnn {

// A direction's h and c, or their gradients. Either may be null.
struct StatePointers {
  void* h;
  void* c;
};

class Handover {
 public:
  Handover() = default;
  Handover(const Sizes& sizes, const Wavefront& wavefront, Scratch& scratch)
      : has_memory_(sizes.cell.has_memory) {
    if (wavefront.lanes == 1) return;
    buffers_ = scratch.matrix(int64_t{4} * wavefront.lanes, sizes.batch * sizes.padded,
                              scratch.acc_dtype());
  }

  // These return the state that a lane's chunk reads, and that which it writes. At the two ends of
  // the sequence, that is the layer's `own`.
  StatePointers before(int lane, const Chunk& chunk, StatePointers own) const {
    return chunk.index == 0 ? own : written_by(lane, chunk.index - 1);
  }
  StatePointers after(int lane, const Chunk& chunk, StatePointers own) const {
    return chunk.is_last ? own : written_by(lane, chunk.index);
  }

 private:
  StatePointers written_by(int lane, int index) const {
    const int first = 4 * lane + index % 2 * 2;
    return {buffers_.row(first), has_memory_ ? buffers_.row(first + 1) : nullptr};
  }

  bool has_memory_ = false;
  Matrix buffers_{};
};

}  // namespace highway_ext::rnn
