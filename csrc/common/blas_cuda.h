// Matrix products on PyTorch's cuBLAS handle and the current stream.
//
// at::mm would do, except that it reads its precision from process-wide matmul settings, and cannot
// give 16-bit factors a float32 product on every supported release.
#pragma once

#include <cublas_v2.h>

#include <memory>

#include "common/matrix.h"

namespace highway_ext {

// Borrows the thread's cuBLAS handle. No other code may use cuBLAS on this thread while it lives.
//
// Each Blas has a workspace of its own. PyTorch's workspace belongs to a stream, and by default all
// graphs are captured on one stream, so two graphs that are replayed at once would share it.
class Blas {
 public:
  // Each of `lanes` streams gets a workspace, which is a quarter of the usual one if `is_small`.
  // Make it before any of those streams forks from the current one.
  Blas(bool tf32, int lanes, bool is_small);
  Blas(const Blas&) = delete;
  Blas& operator=(const Blas&) = delete;
  ~Blas();

  // Sends the products that follow to `stream`, with the lane's workspace. The stream must be
  // joined to the current one before this object ends.
  void divert(int lane, cudaStream_t stream);

  // Other kernels on the lane's stream may use its workspace too.
  std::byte* workspace() const { return static_cast<std::byte*>(memory_.get()) + lane_ * bytes_; }
  int64_t workspace_bytes() const { return bytes_; }

  // Sets `product` to left @ right, or adds that to it, summed in float32 (or float64). No size is
  // zero. Each factor is row-major or column-major. The product is row-major, with the factors'
  // dtype or that of the sums.
  void multiply(const Matrix& left, const Matrix& right, const Matrix& product, bool adds) const;

 private:
  bool tf32_;
  cudaStream_t stream_;
  cublasHandle_t handle_;
  cublasMath_t previous_mode_{};
  int64_t bytes_;
  std::shared_ptr<void> memory_;
  int lane_ = 0;
};

}  // namespace highway_ext
