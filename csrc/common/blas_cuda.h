// Matrix products on PyTorch's cuBLAS handle and the current stream.
//
// at::mm would do, except that it reads its precision from process-wide matmul settings, and cannot
// give 16-bit factors a float32 product on every supported release.
#pragma once

#include <ATen/core/Tensor.h>
#include <cublas_v2.h>

#include <memory>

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

  // product = left @ right, summed in float32 (or float64). Each factor is row-major or
  // column-major. The product is row-major, with the factors' dtype or that of the sums.
  void multiply(const at::Tensor& left, const at::Tensor& right, const at::Tensor& product) const;

 private:
  bool tf32_;
  cudaStream_t stream_;
  cublasHandle_t handle_;
  cublasMath_t previous_mode_{};
  std::shared_ptr<void> workspace_;
};

}  // namespace highway_ext
