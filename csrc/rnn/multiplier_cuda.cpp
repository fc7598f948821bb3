#include "rnn/multiplier_cuda.h"

#include <algorithm>

#include "common/context_cuda.h"
#include "common/cuda/device.h"

namespace highway_ext::rnn::on_gpu {
namespace {

// With fewer multiplications than these, the further launches cost more than the tensor cores save.
constexpr double kFewestOnce = 1 << 28, kFewestAtEachStep = 1 << 26;

bool is_worth_splitting(int64_t rows, const Matrix& right, double fewest) {
  constexpr int64_t kNarrowest = 32;
  return std::min(right.rows, right.columns) >= kNarrowest &&
         static_cast<double>(rows) * static_cast<double>(right.rows * right.columns) >= fewest;
}

}  // namespace

Multiplier::Multiplier(Dtype dtype, bool tf32, int lanes, bool is_small)
    : tf32_(tf32),
      splits_(dtype == Dtype::kFloat32 && !tf32 && current_device().tier == Tier::kHopper),
      lanes_(lanes),
      is_small_(is_small),
      stream_(current_stream()) {}

void Multiplier::divert(int lane, cudaStream_t stream) { blas().divert(lane, stream_ = stream); }

// A third of the workspace is for partials. The rest holds one slab of the right factor at a time.
void Multiplier::multiply(const Matrix& left, const Matrix& right, const Matrix& product,
                          bool adds) {
  if (!splits_ || !is_worth_splitting(left.rows, right, kFewestOnce) ||
      !cuda::can_split(left, product)) {
    return blas().multiply(left, right, product, adds);
  }
  const int64_t pieces = blas().workspace_bytes() * 2 / 3 / cuda::kSplitPieceBytes;
  const int64_t down = ceil_div(right.rows, cuda::kSplitDepth);
  const int64_t across = ceil_div(right.columns, cuda::kSplitColumns);
  // Cutting the sum means reading the product again, and cutting across means reading `left` again.
  const int64_t wide = right.rows > 2 * right.columns
                           ? std::min(across, std::max<int64_t>(pieces / 16, 1))
                           : std::clamp<int64_t>(pieces / down, 1, across);
  const auto evened = [](int64_t all, int64_t most) {
    return (all - 1) / ((all - 1) / most + 1) + 1;
  };
  const int64_t width = evened(across, wide) * cuda::kSplitColumns;
  const int64_t depth = evened(down, pieces / wide) * cuda::kSplitDepth;
  std::byte* halves = blas().workspace();
  const int64_t used = pieces * cuda::kSplitPieceBytes;
  for (int64_t column = 0; column < right.columns; column += width) {
    const int64_t columns = std::min(width, right.columns - column);
    for (int64_t term = 0; term < right.rows; term += depth) {
      const int64_t terms = std::min(depth, right.rows - term);
      cuda::split(right.part(column, columns).row_range(term, terms), halves, stream_);
      cuda::multiply_split({left.part(term, terms), halves, product.part(column, columns),
                            adds || term > 0, halves + used, blas().workspace_bytes() - used},
                           stream_);
    }
  }
}

int64_t Multiplier::kept_bytes(int64_t rows, const Matrix& right) const {
  if (!splits_ || !is_worth_splitting(rows, right, kFewestAtEachStep)) return 0;
  return ceil_div(right.rows, cuda::kSplitDepth) * ceil_div(right.columns, cuda::kSplitColumns) *
         cuda::kSplitPieceBytes;
}

void Multiplier::multiply_kept(const Matrix& left, const Matrix& right, const std::byte* kept,
                               const Matrix& product) {
  if (kept == nullptr) return multiply(left, right, product, /*adds=*/false);
  cuda::multiply_split(
      {left, kept, product, /*adds=*/false, blas().workspace(), blas().workspace_bytes()}, stream_);
}

}  // namespace highway_ext::rnn::on_gpu
