// Products of float32 matrices in halves (halves.cuh), on Hopper. The right factor is split
// beforehand, into *pieces*, and the left one as it is read.
#pragma once

#include <cuda_runtime_api.h>

#include "common/matrix.h"

namespace highway_ext::rnn::cuda {

// A piece has a panel of high halves, one of low halves, and a scale for each column.
inline constexpr int kSplitDepth = 64, kSplitColumns = 128;
inline constexpr int kSplitPieceBytes = 2 * kSplitColumns * kSplitDepth * 2 + 1024;

// Returns whether these two are laid out so that the kernel can take them.
bool can_split(const Matrix& left, const Matrix& product);

// Writes `right` as [tiles of columns, runs of terms] pieces.
void split(const Matrix& right, std::byte* pieces, cudaStream_t stream);

struct SplitProduct {
  Matrix left;
  const std::byte* pieces;
  Matrix product;
  bool adds;
  std::byte* partials;  // room for cutting the sum between blocks, where the tiles are few
  int64_t partial_bytes;
};

// Sets the product to left @ right, or adds that to it.
void multiply_split(const SplitProduct& job, cudaStream_t stream);

}  // namespace highway_ext::rnn::cuda
