// Matrix products on PyTorch's cuBLAS handle and the current stream.
//
// at::mm would do, except that it reads its precision from process-wide matmul settings, and cannot
// give 16-bit factors a float32 product on every supported release.
#pragma once

#include <ATen/core/Tensor.h>

namespace highway_ext {

// product = left @ right, summed in float32 (or float64). Each factor is row-major or column-major.
// The product is row-major, with the factors' dtype or that of the sums.
void cublas_multiply(const at::Tensor& left, const at::Tensor& right, const at::Tensor& product,
                     bool tf32);

}  // namespace highway_ext
