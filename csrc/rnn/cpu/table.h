// Typed rows over the untyped buffers of args.h, and over the kernels' own scratch memory.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <type_traits>
#include <utility>

#include "common/cpu/runtime.h"

namespace highway_ext::rnn::cpu {

// A view of [rows, gates, width] memory. Its pointer is null for an absent tensor.
template <typename Scalar>
class Table {
 public:
  using Pointer = std::conditional_t<std::is_const_v<Scalar>, const void*, void*>;

  Table(Pointer data, int64_t width, int gates = 1)
      : data_(static_cast<Scalar*>(data)), width_(width), row_stride_(gates * width) {}

  Table with_row_stride(int64_t stride) const {
    Table strided = *this;
    strided.row_stride_ = stride;
    return strided;
  }

  explicit operator bool() const { return data_ != nullptr; }

  Scalar* operator()(int64_t row, int gate = 0) const {
    return data_ + row * row_stride_ + gate * width_;
  }

  void clear(int64_t row, int gate = 0) const {
    std::fill_n((*this)(row, gate), width_, Scalar{0});
  }

  // Copies a row from a table of the same width. An absent table counts as zeros.
  void copy_row(int64_t row, const Table<const Scalar>& source) const {
    if (!source) return clear(row);
    std::copy_n(source(row), width_, (*this)(row));
  }

 private:
  Scalar* data_;
  int64_t width_;
  int64_t row_stride_;
};

// A table that owns its memory, which starts on a cache line and is not initialised.
template <typename Scalar>
class Scratch : public Table<Scalar> {
 public:
  Scratch(int64_t rows, int64_t width, int gates = 1)
      : Scratch(runtime.allocate(rows * gates * width * sizeof(Scalar)), width, gates) {}

 private:
  Scratch(std::shared_ptr<void> memory, int64_t width, int gates)
      : Table<Scalar>(memory.get(), width, gates), memory_(std::move(memory)) {}

  std::shared_ptr<void> memory_;
};

}  // namespace highway_ext::rnn::cpu
