// A checked call, as the kernels take it.
#pragma once

#include "common/tensors.h"
#include "conv/args.h"
#include "conv/checks.h"

namespace highway_ext::conv {

// `bias` is contiguous, or undefined.
inline ConvolveArgs args_of(const at::Tensor& input, const at::Tensor& weight,
                            const at::Tensor& bias, const at::Tensor& output,
                            const Geometry& geometry) {
  return {dtype_of(input),          images_of(input),
          images_of(weight),        bias.defined() ? bytes_of(bias) : nullptr,
          images_of(output),        static_cast<int>(geometry.groups),
          pair_of(geometry.stride), pair_of(geometry.dilation),
          pair_of(geometry.padding)};
}

}  // namespace highway_ext::conv
