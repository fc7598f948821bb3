// The small jobs around a stack's products and recurrences: copies, bias gradients and dropout.
//
// Each job's elements have the layer's dtype, or float32 in a 16-bit layer. Strides count elements.
#pragma once

#include <cstdint>
#include <vector>

#include "common/matrix.h"
#include "rnn/cells/shape.h"

namespace highway_ext::rnn {

// Sets to[a, b, c] to from[(a + rotation) % planes, b, c], or to zero past the source's sizes.
struct Copy {
  const void* from;
  void* to;                // its lines, of which there are planes * rows, are `to_stride` apart
  const int32_t* lengths;  // [from_rows], or null. from[a, b] is zero unless a < lengths[b].
  int64_t from_strides[3];
  int64_t to_stride;
  int planes;
  int rows;
  int columns;
  int from_rows;
  int from_columns;
  uint8_t rotation;
  Dtype from_dtype;
  Dtype to_dtype;
};

// Adds up the rows of `terms` into the gradients of a direction's two biases.
struct BiasSums {
  const void* terms;   // [rows, blocks, padded]
  void* grad_bias_ih;  // [projections, hidden], or null
  void* grad_bias_hh;  // [gates, hidden], or null
  int rows;
  int hidden;
  int padded;
  CellShape cell;
  Dtype terms_dtype;
  Dtype ih_dtype;
  Dtype hh_dtype;
};

// Jobs that do not depend on each other.
struct Staging {
  std::vector<Copy> copies;
  std::vector<BiasSums> sums;
};

// Sets `to` to from * keep * scale. Both have the layer's dtype, and they may be the same.
struct Dropout {
  Matrix from;       // [steps * batch, columns]
  Matrix to;         // likewise, with contiguous rows
  const bool* keep;  // [steps, batch, columns]
  int64_t keep_strides[3];
  int batch;
  double scale;
};

// On the CPU, all of a job's elements are float32, or all are float64.
namespace cpu {

void copy(const Copy& job);
void sum(const BiasSums& job);
void drop(const Dropout& job);

}  // namespace cpu

}  // namespace highway_ext::rnn
