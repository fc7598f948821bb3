// What the recurrence kernels take, on the CPU and on the GPU.
//
// A pointer is to the layer's dtype unless it is marked "wide": float32, or float64 in a float64
// layer. Every buffer is contiguous unless it comes with strides.
#pragma once

#include <cstdint>

#include "common/arithmetic.h"
#include "rnn/cells/lstm.h"

namespace highway_ext::rnn {

// Our own buffers pad the hidden size to a multiple of this, so that any layer gets aligned
// vector accesses. Units in the padding stay zero.
inline constexpr int kAlignment = 16;
// cuBLAS's fast kernels need the input's features padded to a multiple of this.
inline constexpr int kFeatureAlignment = 8;

// Where a row's steps lie among the tokens: at `first`, and then each Layer::advance further on.
struct alignas(8) Track {
  int length;
  int first;
};

// One direction of one layer. Its tokens are either *padded*, [steps, batch], or *joined*: one row
// after another, with nothing between them.
struct Layer {
  Dtype dtype;
  bool highway;
  bool reverse;
  int steps;
  int batch;
  int hidden;
  int padded;  // hidden, rounded up to kAlignment
  int tokens;
  int advance;             // from the token of one step to that of the next
  const int32_t* lengths;  // [batch], or null when every row is full
  const int32_t* starts;   // [batch]: each row's earliest token; null unless they are joined
  const void* weight_hh;   // [gates * hidden, hidden]
  const void* mask;        // wide [batch, hidden], or null

  HIGHWAY_INLINE bool is_joined() const { return starts != nullptr; }
  HIGHWAY_INLINE bool has_padding() const { return lengths != nullptr && !is_joined(); }

  // prepare_lengths has checked a user's lengths. The clamps keep a raw call inside its buffers.
  HIGHWAY_INLINE Track track_of(int row) const {
    const int start = is_joined() ? clamp(starts[row], 0, tokens) : row;
    int length = lengths != nullptr ? clamp(lengths[row], 0, steps) : steps;
    if (is_joined()) length = clamp(length, 0, tokens - start);
    return {length, reverse ? start - (length - 1) * advance : start};
  }

  HIGHWAY_INLINE int length_of(int row) const { return track_of(row).length; }
  HIGHWAY_INLINE int token_of(Track track, int step) const { return track.first + step * advance; }
  // In both directions a row visits its own tokens first, and its padding afterwards.
  HIGHWAY_INLINE int padding_of(int row, int step) const { return step * batch + row; }
};

struct ForwardArgs {
  Layer layer;
  const void* bias_ih;  // [projections * hidden], or null
  const void* bias_hh;  // [gates * hidden], or null
  const void* h_0;      // [batch, hidden], or null for zeros
  const void* c_0;      // [batch, hidden], or null for zeros
  // [tokens, saved_count, padded]. It arrives holding the input's projections. When saving,
  // each token's are overwritten with what saved_count describes; in padding only the
  // last block is, with zeros.
  void* gates;
  void* cells;   // wide [tokens, padded]: c before each step. Null to save nothing.
  void* output;  // [tokens, hidden]
  void* h_n;     // [batch, hidden]
  void* c_n;     // [batch, hidden]
};

// A [tokens, hidden] matrix whose strides, counted in elements, are at most kMaxStride.
struct StridedMatrix {
  const void* data;
  int64_t token_stride;
  int64_t unit_stride;
};
inline constexpr int64_t kMaxStride = int64_t{1} << 28;

struct BackwardArgs {
  Layer layer;
  const void* gates;          // as the forward pass saved them
  const void* cells;          // likewise
  const void* output;         // [tokens, hidden]
  StridedMatrix grad_output;  // null data for zeros
  const void* grad_h_n;       // [batch, hidden], or null for zeros
  const void* grad_c_n;       // [batch, hidden], or null for zeros
  void* grad_gates;           // [tokens, projections, padded]; zero in padding
  void* grad_h_0;             // [batch, hidden]
  void* grad_c_0;             // [batch, hidden]
};

// The recurrence on the CPU, for float32 and float64 layers with at least one token. Its results
// are the same, bit for bit, on any number of threads. The GPU's recurrence may need cuBLAS between
// its launches, so it starts in primitives_cuda.cpp and not through run_kernel.
namespace cpu {

void recur_forward(const ForwardArgs& args);
void recur_backward(const BackwardArgs& args);

}  // namespace cpu

}  // namespace highway_ext::rnn
