#include "common/blas_cuda.h"

#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/Exceptions.h>

#include "common/context_cuda.h"

namespace highway_ext {
namespace {

// These are the sizes that cuBLAS's manual recommends, and PyTorch's defaults.
size_t workspace_bytes() {
  return size_t{at::cuda::getCurrentDeviceProperties()->major >= 9 ? 32U : 4U} << 20;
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

Blas::Blas(bool tf32)
    : tf32_(tf32), stream_(current_stream()), handle_(at::cuda::getCurrentCUDABlasHandle()) {
  workspaces_[0] = allocate_scratch(workspace_bytes());
  TORCH_CUDABLAS_CHECK(cublasSetWorkspace(handle_, workspaces_[0].get(), workspace_bytes()));
  TORCH_CUDABLAS_CHECK(cublasGetMathMode(handle_, &previous_mode_));
  TORCH_CUDABLAS_CHECK(
      cublasSetMathMode(handle_, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
}

Blas::~Blas() {
  cublasSetMathMode(handle_, previous_mode_);
  // This makes the handle forget our workspace. PyTorch sets its own each time it takes the handle.
  cublasSetStream(handle_, stream_);
}

void Blas::reserve_side() { workspaces_[1] = allocate_scratch(workspace_bytes()); }

void Blas::divert(std::optional<cudaStream_t> side) {
  TORCH_CUDABLAS_CHECK(cublasSetStream(handle_, side.value_or(stream_)));
  TORCH_CUDABLAS_CHECK(
      cublasSetWorkspace(handle_, workspaces_.at(side ? 1 : 0).get(), workspace_bytes()));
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
