// A pass's arena, and the copies that bring the user's tensors into the layouts that it needs.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <array>
#include <utility>

#include "rnn/staging.h"

namespace highway_ext::rnn {

// One of the user's tensors, seen as three dimensions.
struct Source {
  void* data = nullptr;  // null for an absent tensor
  Dtype dtype{};
  std::array<int64_t, 3> sizes{};
  std::array<int64_t, 3> strides{};

  // The tensor has one or three dimensions, or is undefined.
  static Source of(const at::Tensor& tensor);
  // Sees a [blocks * hidden, any] weight as [blocks, hidden, any]. It may be undefined.
  static Source of_weight(const at::Tensor& weight, int64_t hidden);

  // Whether one stride leads from each line to the next, so that `as_matrix` applies.
  bool is_matrix() const;
  Matrix as_matrix() const;
};

// New tensors that a pass fills only later, so that until then each can serve as one buffer.
using Spare = c10::SmallVector<const at::Tensor*, 2>;

class Scratch {
 public:
  Scratch(const at::TensorOptions& options, Dtype dtype) : options_(options), dtype_(dtype) {}

  // Calls `take_all` once to measure the arena, and unless that is empty, again to fill it.
  void lay_out(c10::function_ref<void()> take_all);
  // Calls `take_turn` for each turn from `last` down to `first`. They all take the same memory.
  void overlay(int64_t first, int64_t last, c10::function_ref<void(int64_t)> take_turn);
  // Returns the copies that were asked for since the last call of this.
  std::vector<Copy> hand_over_copies() { return std::exchange(copies_, {}); }

  Dtype dtype() const { return dtype_; }
  Dtype acc_dtype() const { return dtype_ == Dtype::kFloat64 ? dtype_ : Dtype::kFloat32; }

  std::byte* take(int64_t bytes);
  // Takes the bytes from `spare` if it has them, and otherwise from the arena.
  std::byte* borrow(int64_t bytes, Spare& spare);
  Matrix matrix(int64_t rows, int64_t columns) { return matrix(rows, columns, dtype_); }
  Matrix matrix(int64_t rows, int64_t columns, Dtype dtype);

  // These return the source's lines as a matrix of the pass's dtype, and copy only if they must.
  Matrix contiguous(const Source& source);
  // Each plane gets `rows` lines of `columns`, aligned for vector loads. With `lengths`, the steps
  // past each row's are zeros.
  Matrix padded(const Source& source, int64_t rows, int64_t columns,
                const int32_t* lengths = nullptr);

  void clear(const Matrix& matrix);

 private:
  bool serves_as_it_is(const Source& source) const;
  Matrix copied(const Source& source, int64_t rows, int64_t columns, const int32_t* lengths);

  at::TensorOptions options_;
  Dtype dtype_;
  at::Tensor memory_;
  int64_t used_ = 0;
  std::vector<Copy> copies_;
};

// Returns the job that copies `source` into `to`, whose rows are `rows` lines for each plane.
Copy copy_of(const Source& source, const Matrix& to, int64_t rows);

}  // namespace highway_ext::rnn
