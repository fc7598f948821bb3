// What the recurrence kernels take, on the CPU and on the GPU.
//
// A pointer is to the layer's dtype unless it is marked "wide": float32, or float64 in a float64
// layer. Every buffer is contiguous unless it comes with strides.
#pragma once

#include <cstdint>

#include "common/portable.h"
#include "lstm/cell.h"

namespace highway_ext::lstm {

// Our own buffers pad the hidden size to a multiple of this, so that any layer gets aligned
// vector accesses. Units in the padding stay zero.
inline constexpr int kAlignment = 16;
// cuBLAS's fast kernels need the input's features padded to a multiple of this.
inline constexpr int kFeatureAlignment = 8;

// One direction of one layer.
struct Layer {
  Dtype dtype;
  bool highway;
  bool reverse;
  int steps;
  int batch;
  int hidden;
  int padded;              // hidden, rounded up to kAlignment
  const int32_t* lengths;  // [batch], or null when every row is full
  const void* weight_hh;   // [gates * hidden, hidden]
  const void* mask;        // wide [batch, hidden], or null

  // Lengths on the device cannot be checked without waiting, so they are clamped.
  HIGHWAY_INLINE int length_of(int row) const {
    const int length = lengths != nullptr ? lengths[row] : steps;
    return length < 0 ? 0 : length > steps ? steps : length;
  }

  // Where in a [steps, batch, ...] buffer a row is at its `step`-th step. In both directions a
  // row visits its own tokens first, and its padding afterwards.
  HIGHWAY_INLINE int token_of(int row, int length, int step) const {
    return (reverse && step < length ? length - 1 - step : step) * batch + row;
  }
};

struct ForwardArgs {
  Layer layer;
  const void* bias_ih;  // [projections * hidden], or null
  const void* bias_hh;  // [gates * hidden], or null
  const void* h_0;      // [batch, hidden], or null for zeros
  const void* c_0;      // [batch, hidden], or null for zeros
  // [steps, batch, saved_count, padded]. It arrives holding the input's projections. When saving,
  // each token's are overwritten with what saved_count describes; past a row's length only the
  // last block is, with zeros.
  void* gates;
  void* cells;   // wide [steps, batch, padded]: c before each step. Null to save nothing.
  void* output;  // [steps, batch, hidden]
  void* h_n;     // [batch, hidden]
  void* c_n;     // [batch, hidden]
};

// A [steps * batch, hidden] matrix whose strides, counted in elements, are at most kMaxStride.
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
  const void* output;         // [steps, batch, hidden]
  StridedMatrix grad_output;  // null data for zeros
  const void* grad_h_n;       // [batch, hidden], or null for zeros
  const void* grad_c_n;       // [batch, hidden], or null for zeros
  void* grad_gates;           // [steps, batch, projections, padded]; zero past a row's length
  void* grad_h_0;             // [batch, hidden]
  void* grad_c_0;             // [batch, hidden]
};

}  // namespace highway_ext::lstm
