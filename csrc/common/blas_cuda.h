// Matrix products on PyTorch's cuBLAS handle and the current stream.
//
// at::mm would do, except that it reads its precision from process-wide matmul settings, and cannot
// give 16-bit factors a float32 product on every supported release.
#pragma once

#include <cublas_v2.h>

#include <array>
#include <memory>
#include <optional>

#include "common/matrix.h"

namespace highway_ext {

// Borrows the thread's cuBLAS handle. No other code may use cuBLAS on this thread while it lives.
//
// Each Blas has a workspace of its own. PyTorch's workspace belongs to a stream, and by default all
// graphs are captured on one stream, so two graphs that are replayed at once would share it.
class Blas {
 public:
  explicit Blas(bool tf32);
  Blas(const Blas&) = delete;
  Blas& operator=(const Blas&) = delete;
  ~Blas();

  // Allocates the second workspace. Call this before the side stream forks from the current one.
  void reserve_side();
  // Sends the products that follow to `side`, which has a second workspace. It must be joined to
  // the current stream before this object ends. With no stream, they go to the current one again.
  void divert(std::optional<cudaStream_t> side);

  // Sets `product` to left @ right, or adds that to it, summed in float32 (or float64). No size is
  // zero. Each factor is row-major or column-major. The product is row-major, with the factors'
  // dtype or that of the sums.
  void multiply(const Matrix& left, const Matrix& right, const Matrix& product, bool adds) const;

 private:
  bool tf32_;
  cudaStream_t stream_;
  cublasHandle_t handle_;
  cublasMath_t previous_mode_{};
  std::array<std::shared_ptr<void>, 2> workspaces_;
};

}  // namespace highway_ext
