// A view of a matrix in memory, for code that must not pay for a tensor's views.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/portable.h"

namespace highway_ext {

// Strides count elements.
struct Matrix {
  void* data;  // null if there is none
  Dtype dtype;
  int64_t rows;
  int64_t columns;
  int64_t row_stride;
  int64_t column_stride = 1;

  Matrix transposed() const { return {data, dtype, columns, rows, column_stride, row_stride}; }

  Matrix part(int64_t first_column, int64_t count) const {
    return {advanced(first_column * column_stride), dtype, rows, count, row_stride, column_stride};
  }

  Matrix row_range(int64_t first, int64_t count) const {
    return {row(first), dtype, count, columns, row_stride, column_stride};
  }

  // Returns the start of a row, or null if there is no matrix.
  void* row(int64_t index) const { return advanced(index * row_stride); }

 private:
  void* advanced(int64_t elements) const {
    return data != nullptr ? static_cast<std::byte*>(data) + elements * size_of(dtype) : nullptr;
  }
};

}  // namespace highway_ext
