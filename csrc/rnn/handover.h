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
  Handover(const Sizes& sizes, const Wavefront& wavefront, Scratch& scratch) {
    if (wavefront.lanes == 1) return;
    const auto buffers = [&](Dtype dtype) {
      return scratch.matrix(int64_t{2} * wavefront.lanes, sizes.batch * sizes.padded, dtype);
    };
    h_ = buffers(scratch.dtype());
    if (sizes.cell.has_memory) c_ = buffers(scratch.dtype());
    carried_ = buffers(scratch.acc_dtype());
  }

  // These return the state that a lane's chunk reads, and that which it writes. At the two ends of
  // the sequence, that is the layer's `own`.
  StatePointers before(int lane, const Chunk& chunk, StatePointers own) const {
    return chunk.index == 0 ? own : written_by(lane, chunk.index - 1);
  }
  StatePointers after(int lane, const Chunk& chunk, StatePointers own) const {
    return chunk.is_last ? own : written_by(lane, chunk.index);
  }

  Carried carried(int lane, const Chunk& chunk) const {
    return {chunk.index == 0 ? nullptr : carried_.row(row_of(lane, chunk.index - 1)),
            chunk.is_last ? nullptr : carried_.row(row_of(lane, chunk.index))};
  }

 private:
  static int row_of(int lane, int index) { return 2 * lane + index % 2; }
  StatePointers written_by(int lane, int index) const {
    return {h_.row(row_of(lane, index)), c_.row(row_of(lane, index))};
  }

  Matrix h_{}, c_{}, carried_{};
};

}  // namespace highway_ext::rnn
