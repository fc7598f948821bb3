// The two operators on patches. args.h defines the terms.
#pragma once

#include <ATen/core/Tensor.h>

namespace highway_ext::faults::patches {

// `window` is its size, stride, padding and dilation, each for rows and then for columns.
at::Tensor gather(const at::Tensor& clean, const at::Tensor& pixels, const at::Tensor& versions,
                  at::IntArrayRef window, double outside, int64_t block_pixels);

// Returns CompareArgs::extents.
at::Tensor compare(const at::Tensor& clean, const at::Tensor& pixels, const at::Tensor& versions);

}  // namespace highway_ext::faults::patches
