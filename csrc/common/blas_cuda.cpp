#include "common/blas_cuda.h"

#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/Exceptions.h>

#include <array>

#include "common/context_cuda.h"

namespace highway_ext {
namespace {

// These are the sizes that cuBLAS's manual recommends, and PyTorch's defaults.
int64_t usual_workspace_bytes() {
  return int64_t{at::cuda::getCurrentDeviceProperties()->major >= 9 ? 32 : 4} << 20;
}

cudaDataType type_of(const Matrix& matrix) {
  constexpr std::array kTypes{CUDA_R_16F, CUDA_R_16BF, CUDA_R_32F, CUDA_R_64F};
  return kTypes.at(static_cast<int>(matrix.dtype));
}

// cuBLAS is column-major, so it sees a row-major matrix as its transpose.
struct Transposed {
  explicit Transposed(const Matrix& matrix)
      : operation(matrix.column_stride == 1 ? CUBLAS_OP_N : CUBLAS_OP_T),
        leading(static_cast<int>(std::max(matrix.row_stride, matrix.column_stride))) {}

  cublasOperation_t operation;
  int leading;
};

}  // namespace

Blas::Blas(bool tf32, int lanes, bool is_small)
    : tf32_(tf32),
      stream_(current_stream()),
      handle_(at::cuda::getCurrentCUDABlasHandle()),
      bytes_(usual_workspace_bytes() / (is_small ? 4 : 1)),
      memory_(allocate_scratch(lanes * bytes_)) {
  TORCH_CUDABLAS_CHECK(cublasSetWorkspace(handle_, workspace(), bytes_));
  TORCH_CUDABLAS_CHECK(cublasGetMathMode(handle_, &previous_mode_));
  TORCH_CUDABLAS_CHECK(
      cublasSetMathMode(handle_, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
}

Blas::~Blas() {
  cublasSetMathMode(handle_, previous_mode_);
  // This makes the handle forget our workspace. PyTorch sets its own each time it takes the handle.
  cublasSetStream(handle_, stream_);
}

void Blas::divert(int lane, cudaStream_t stream) {
  lane_ = lane;
  TORCH_CUDABLAS_CHECK(cublasSetStream(handle_, stream));
  TORCH_CUDABLAS_CHECK(cublasSetWorkspace(handle_, workspace(), bytes_));
}

void Blas::multiply(const Matrix& left, const Matrix& right, const Matrix& product,
                    bool adds) const {
  const cudaDataType type = type_of(left);
  const bool doubles = type == CUDA_R_64F;
  const cublasComputeType_t sums = doubles                       ? CUBLAS_COMPUTE_64F
                                   : tf32_ && type == CUDA_R_32F ? CUBLAS_COMPUTE_32F_FAST_TF32
                                                                 : CUBLAS_COMPUTE_32F;
  static constexpr std::array<float, 2> kFloats{0, 1};
  static constexpr std::array<double, 2> kDoubles{0, 1};
  const auto scalar = [&](int value) -> const void* {
    return doubles ? static_cast<const void*>(&kDoubles[value]) : &kFloats[value];
  };

  const Transposed a(right), b(left), c(product);
  TORCH_CUDABLAS_CHECK(
      cublasGemmEx(handle_, a.operation, b.operation, static_cast<int>(right.columns),
                   static_cast<int>(left.rows), static_cast<int>(left.columns), scalar(1),
                   right.data, type, a.leading, left.data, type, b.leading, scalar(adds ? 1 : 0),
                   product.data, type_of(product), c.leading, sums, CUBLAS_GEMM_DEFAULT));
}

}  // namespace highway_ext
