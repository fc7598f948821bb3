#include "common/blas_cuda.h"

#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/CUDADataType.h>
#include <ATen/cuda/Exceptions.h>

#include "common/context_cuda.h"

namespace highway_ext {
namespace {

// These are the sizes that cuBLAS's manual recommends, and PyTorch's defaults.
size_t workspace_bytes() {
  return size_t{at::cuda::getCurrentDeviceProperties()->major >= 9 ? 32U : 4U} << 20;
}

// Returns the leading dimension. A dimension of size one may have any stride in torch, but cuBLAS
// needs one that spans a whole row or column and fits an int.
int leading_of(const at::Tensor& matrix, int outer) {
  return static_cast<int>(matrix.size(outer) > 1 ? matrix.stride(outer) : matrix.size(1 - outer));
}

// cuBLAS is column-major, so it sees a row-major matrix as its transpose.
struct Transposed {
  explicit Transposed(const at::Tensor& matrix)
      : operation(matrix.stride(1) == 1 ? CUBLAS_OP_N : CUBLAS_OP_T),
        leading(leading_of(matrix, operation == CUBLAS_OP_N ? 0 : 1)) {}

  cublasOperation_t operation;
  int leading;
};

}  // namespace

Blas::Blas(bool tf32)
    : tf32_(tf32), stream_(current_stream()), handle_(at::cuda::getCurrentCUDABlasHandle()) {
  const size_t bytes = workspace_bytes();
  workspace_ = allocate_scratch(bytes);
  TORCH_CUDABLAS_CHECK(cublasGetMathMode(handle_, &previous_mode_));
  TORCH_CUDABLAS_CHECK(
      cublasSetMathMode(handle_, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
  TORCH_CUDABLAS_CHECK(cublasSetWorkspace(handle_, workspace_.get(), bytes));
}

Blas::~Blas() {
  cublasSetMathMode(handle_, previous_mode_);
  // This makes the handle forget our workspace. PyTorch sets its own each time it takes the handle.
  cublasSetStream(handle_, stream_);
}

void Blas::multiply(const at::Tensor& left, const at::Tensor& right,
                    const at::Tensor& product) const {
  if (left.size(1) == 0) product.zero_();
  if (left.size(1) == 0 || product.numel() == 0) return;

  const cudaDataType type = at::cuda::ScalarTypeToCudaDataType(left.scalar_type());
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
  TORCH_CUDABLAS_CHECK(cublasGemmEx(
      handle_, a.operation, b.operation, static_cast<int>(right.size(1)),
      static_cast<int>(left.size(0)), static_cast<int>(left.size(1)), scalar(1),
      right.const_data_ptr(), type, a.leading, left.const_data_ptr(), type, b.leading, scalar(0),
      product.data_ptr(), at::cuda::ScalarTypeToCudaDataType(product.scalar_type()), c.leading,
      sums, CUBLAS_GEMM_DEFAULT));
}

}  // namespace highway_ext
