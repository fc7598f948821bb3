// A pass's matrix products on the GPU. They go to cuBLAS, except for large ones in float32 without
// TF32, which Hopper does faster as split products (cuda/split_product.h).
#pragma once

#include <optional>

#include "common/blas_cuda.h"
#include "rnn/cuda/split_product.h"

namespace highway_ext::rnn::on_gpu {

class Multiplier {
 public:
  // The last two are as for a Blas.
  Multiplier(Dtype dtype, bool tf32, int lanes, bool is_small);

  // Allocates the workspaces, if that has not been done. It must be before the lanes fork.
  Blas& blas() { return blas_ ? *blas_ : blas_.emplace(tf32_, lanes_, is_small_); }
  void divert(int lane, cudaStream_t stream);

  void multiply(const Matrix& left, const Matrix& right, const Matrix& product, bool adds);

  // These are for a right factor that is multiplied at every step. The first returns the bytes to
  // keep its halves in, or zero if cuBLAS is to multiply it.
  int64_t kept_bytes(int64_t rows, const Matrix& right) const;
  void keep(const Matrix& right, std::byte* kept) const { cuda::split(right, kept, stream_); }
  void multiply_kept(const Matrix& left, const Matrix& right, const std::byte* kept,
                     const Matrix& product);

 private:
  const bool tf32_, splits_;
  const int lanes_;
  const bool is_small_;
  cudaStream_t stream_;
  std::optional<Blas> blas_;
};

}  // namespace highway_ext::rnn::on_gpu
