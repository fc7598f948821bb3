#include "rnn/scratch.h"

#include <ATen/ops/empty.h>

#include "common/tensors.h"

namespace highway_ext::rnn {

Source Source::of(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  const at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  if (sizes.size() == 1) {
    return {bytes_of(tensor), dtype_of(tensor), {1, 1, sizes[0]}, {0, 0, strides[0]}};
  }
  return {bytes_of(tensor),
          dtype_of(tensor),
          {sizes[0], sizes[1], sizes[2]},
          {strides[0], strides[1], strides[2]}};
}

Source Source::of_weight(const at::Tensor& weight, int64_t hidden) {
  if (!weight.defined()) return {};
  return {bytes_of(weight),
          dtype_of(weight),
          {weight.size(0) / hidden, hidden, weight.size(1)},
          {weight.stride(0) * hidden, weight.stride(0), weight.stride(1)}};
}

bool Source::is_matrix() const {
  return sizes[0] == 1 || sizes[1] == 1 || strides[0] == sizes[1] * strides[1];
}

Matrix Source::as_matrix() const {
  const int64_t lines = sizes[0] * sizes[1];
  const int64_t stride = lines == 1 ? sizes[2] : strides[sizes[1] == 1 ? 0 : 1];
  return {data, dtype, lines, sizes[2], stride, sizes[2] == 1 ? 1 : strides[2]};
}

void Scratch::lay_out(c10::function_ref<void()> take_all) {
  take_all();
  if (used_ == 0) return;
  memory_ = at::empty({used_}, options_.dtype(at::kByte));
  used_ = 0;
  copies_.clear();
  take_all();
}

void Scratch::overlay(int64_t first, int64_t last, c10::function_ref<void(int64_t)> take_turn) {
  const int64_t start = used_;
  for (int64_t turn = last; turn >= first; --turn) {
    const int64_t end = std::exchange(used_, start);
    take_turn(turn);
    used_ = std::max(used_, end);
  }
}

std::byte* Scratch::take(int64_t bytes) {
  constexpr int kAlignment = 256;
  // No machine has this much, so the sum can stop there and the allocation still fails.
  constexpr int64_t kVast = int64_t{1} << 56;
  const int64_t offset = used_;
  used_ = std::min(used_ + round_up(bytes, kAlignment), kVast);
  if (memory_.defined()) return bytes_of(memory_) + offset;
  // While the arena is measured, any aligned address stands in. Nothing is read or written there.
  return reinterpret_cast<std::byte*>(kAlignment + offset);  // NOLINT(performance-no-int-to-ptr)
}

std::byte* Scratch::borrow(int64_t bytes, Spare& spare) {
  for (const at::Tensor*& tensor : spare) {
    const bool fits =
        tensor != nullptr && tensor->defined() && bytes <= static_cast<int64_t>(tensor->nbytes());
    if (fits) return bytes_of(*std::exchange(tensor, nullptr));
  }
  return take(bytes);
}

Matrix Scratch::matrix(int64_t rows, int64_t columns, Dtype dtype) {
  return {take(rows * columns * size_of(dtype)), dtype, rows, columns, columns};
}

bool Scratch::serves_as_it_is(const Source& source) const {
  const Matrix matrix = source.as_matrix();
  return source.dtype == dtype_ && source.is_matrix() && matrix.column_stride == 1 &&
         matrix.row_stride == matrix.columns;
}

Matrix Scratch::contiguous(const Source& source) {
  // Rows that could be aligned must be, since the direct path sums the others in another order.
  const bool is_shifted = source.sizes[2] * size_of(dtype_) % 16 == 0 &&
                          reinterpret_cast<uintptr_t>(source.data) % 16 != 0;
  if (source.data == nullptr || (serves_as_it_is(source) && !is_shifted)) return source.as_matrix();
  return copied(source, source.sizes[1], source.sizes[2], nullptr);
}

Matrix Scratch::padded(const Source& source, int64_t rows, int64_t columns,
                       const int32_t* lengths) {
  if (source.data == nullptr) return {};
  const bool ready = serves_as_it_is(source) && source.sizes[1] == rows &&
                     source.sizes[2] == columns && lengths == nullptr &&
                     reinterpret_cast<uintptr_t>(source.data) % 16 == 0;
  return ready ? source.as_matrix() : copied(source, rows, columns, lengths);
}

Matrix Scratch::copied(const Source& source, int64_t rows, int64_t columns,
                       const int32_t* lengths) {
  const Matrix copy = matrix(source.sizes[0] * rows, columns);
  copies_.emplace_back(copy_of(source, copy, rows)).lengths = lengths;
  return copy;
}

void Scratch::clear(const Matrix& matrix) {
  const Source nothing{.dtype = matrix.dtype, .sizes = {1, 0, 0}};
  if (matrix.columns > 0) copies_.push_back(copy_of(nothing, matrix, matrix.rows));
}

Copy copy_of(const Source& source, const Matrix& to, int64_t rows) {
  return {.from = source.data,
          .to = to.data,
          .lengths = nullptr,
          .from_strides = {source.strides[0], source.strides[1], source.strides[2]},
          .to_stride = to.row_stride,
          .planes = static_cast<int>(source.sizes[0]),
          .rows = static_cast<int>(rows),
          .columns = static_cast<int>(to.columns),
          .from_rows = static_cast<int>(source.sizes[1]),
          .from_columns = static_cast<int>(source.sizes[2]),
          .rotation = 0,
          .from_dtype = source.dtype,
          .to_dtype = to.dtype};
}

}  // namespace highway_ext::rnn
