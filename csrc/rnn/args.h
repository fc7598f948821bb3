// The arguments of the recurrence kernels, on the CPU and on the GPU.
//
// A pointer is to the layer's dtype, unless it is marked "acc" for the accumulator type. That is
// float32, or float64 in a float64 layer. Every buffer is contiguous unless it comes with strides.
#pragma once

#include <cstdint>

#include "common/arithmetic.h"
#include "rnn/cells/cells.h"

namespace highway_ext::rnn {

// Our own buffers pad the hidden size to a multiple of this, so that any layer gets aligned
// vector accesses. Units in the padding stay zero.
inline constexpr int kAlignment = 16;
// cuBLAS's fast kernels need the input's features padded to a multiple of this.
inline constexpr int kFeatureAlignment = 8;

// A call of at most this many steps may read the weights where they lie, without packing them.
inline constexpr int kFewSteps = 3;

// The tokens of one batch row. Step s is at token `first + s * Layer::token_stride`.
struct alignas(8) Sequence {
  int length;
  int first;
};

// One direction of one layer. Its tokens are either *padded* to [steps, batch], or *joined*, which
// means that the rows follow one another with no padding between them.
struct Layer {
  Dtype dtype;
  CellKind cell;
  bool reverse;
  int steps;
  int batch;
  int features;  // of the input; where a plan serves a whole stack, the most in any layer
  int hidden;
  int padded;     // hidden, rounded up to kAlignment
  int proj_size;  // or zero; cuda/projection.h says what changes with one
  int skipped;    // steps before a chunk's own, which `lengths` counts too: see wavefront.h
  int tokens;
  int token_stride;        // from the token of one step to that of the next
  const int32_t* lengths;  // [batch], or null when every row is full
  const int32_t* starts;   // [batch]: each row's earliest token; null unless they are joined
  const uint8_t* resets;   // [tokens]: whether a new sequence starts there; or null
  const uint8_t* cuts;     // This and the next follow from `resets`: see set_resets.
  uint32_t cut_margin;
  const void* weight_hh;  // [gates * hidden, hidden]
  const void* mask;       // acc [batch, hidden], or null

  HIGHWAY_INLINE bool is_joined() const { return starts != nullptr; }
  HIGHWAY_INLINE bool has_padding() const { return lengths != nullptr && !is_joined(); }

  // prepare_lengths has checked a user's lengths. The clamps keep a direct call of the operator,
  // which skips that check, inside its buffers.
  HIGHWAY_INLINE Sequence sequence_of(int row) const {
    if (lengths == nullptr && !is_joined())
      return {steps, reverse ? row - (steps - 1) * token_stride : row};
    const int start = is_joined() ? clamp(starts[row], 0, tokens) : row;
    int length =
        lengths != nullptr ? clamp(lengths[row], skipped, skipped + steps) - skipped : steps;
    if (is_joined()) length = clamp(length, 0, tokens - start);
    return {length, reverse ? start - (length - 1) * token_stride : start};
  }

  HIGHWAY_INLINE int length_of(int row) const { return sequence_of(row).length; }
  HIGHWAY_INLINE int token_of(Sequence sequence, int step) const {
    return sequence.first + step * token_stride;
  }
  // Returns the token of a step past the row's length. In both directions, a row visits its own
  // tokens first and its padding afterwards.
  HIGHWAY_INLINE int padding_of(int row, int step) const { return step * batch + row; }

  // A *cut* is where the state is dropped: going forward before a reset's token, and going backward
  // after it. There is none after a row's last step. The flag is returned as it was loaded.
  HIGHWAY_INLINE uint32_t cut_after(Sequence sequence, int step) const {
    const bool possible = step + cut_margin < static_cast<uint32_t>(sequence.length);
    return possible ? cuts[static_cast<uint32_t>(token_of(sequence, step))] : 0;
  }
  // Works out what it can ahead of the steps, where every instruction counts.
  void set_resets(const uint8_t* flags) {
    resets = flags;
    cuts = flags == nullptr || reverse ? flags : flags + token_stride;
    cut_margin = flags != nullptr ? 1 : 1U << 31;
  }
  HIGHWAY_INLINE bool drops_initial_state(Sequence sequence) const {
    return resets != nullptr && !reverse && sequence.length > 0 && resets[sequence.first] != 0;
  }
};

// A [tokens, hidden] matrix whose strides, counted in elements, are at most kMaxStride.
struct StridedMatrix {
  const void* data;
  int64_t token_stride;
  int64_t unit_stride;
};
inline constexpr int64_t kMaxStride = int64_t{1} << 28;

// What one chunk of a wavefront leaves for the next besides its final state, which is rounded: c or
// its gradient, or h's if the cell has no memory. Each is acc [batch, padded], or null. The CPU
// rounds nothing, and has no use for them.
struct Carried {
  const void* before;
  void* after;
};

// A cell with no memory has no c_0 and no c_n, and no gradients of them.
struct ForwardArgs {
  Layer layer;
  const void* bias_ih;  // [projections * hidden], or null
  const void* bias_hh;  // [gates * hidden], or null
  const void* h_0;      // [batch, hidden], or null for zeros
  const void* c_0;      // [batch, hidden], or null for zeros
  // [tokens, saved, padded]. On entry, the blocks that have input weights hold the input's
  // projections. When saving, the kernel overwrites them with the kept blocks and the masked h. At
  // a padding token it writes only the masked h, as zeros.
  void* gates;
  void* cells;            // acc [tokens, padded]: c before each step. Null to save nothing.
  void* output;           // [tokens, hidden]
  int64_t output_stride;  // from one token to the next
  void* h_n;              // [batch, hidden]
  void* c_n;              // [batch, hidden]
  void*
      masked_h;  // Only with a proj_size: [tokens, that padded], in place of the block of `gates`.
  Carried carried;
};

struct BackwardArgs {
  Layer layer;
  const void* gates;          // as the forward pass saved them
  const void* cells;          // likewise
  StridedMatrix output;       // with contiguous rows; only for a cell that reads it
  StridedMatrix grad_output;  // null data for zeros
  const void* grad_h_n;       // [batch, hidden], or null for zeros
  const void* grad_c_n;       // [batch, hidden], or null for zeros
  void* grad_gates;           // [tokens, blocks, padded]; zero in padding
  void* grad_h_0;             // [batch, hidden]
  void* grad_c_0;             // [batch, hidden]
  void* grad_h;               // Only with a proj_size: [tokens, that padded]; zero in padding.
  bool wants_state;           // If not, those two may be left with any values.
  Carried carried;
};

// The recurrence on the CPU, for float32 and float64 layers with at least one token. Its results
// are the same, bit for bit, on any number of threads. The GPU's recurrence may need cuBLAS between
// its launches, so it starts in executor_cuda.cpp and not through run_kernel.
namespace cpu {

void recur_forward(const ForwardArgs& args);
void recur_backward(const BackwardArgs& args);

}  // namespace cpu

}  // namespace highway_ext::rnn
