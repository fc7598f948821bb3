// Converts a checked call's tensors into the kernels' arguments.
#pragma once

#include "common/tensors.h"
#include "conv/args.h"
#include "conv/checks.h"

namespace highway_ext::conv {

// `bias` is contiguous, or undefined.
inline ConvolveArgs args_of(const at::Tensor& input, const at::Tensor& weight,
                            const at::Tensor& bias, const at::Tensor& output,
                            const Geometry& geometry) {
  return {.dtype = dtype_of(input),
          .input = images_of(input),
          .weight = images_of(weight),
          .bias = bias.defined() ? bytes_of(bias) : nullptr,
          .output = images_of(output),
          .groups = static_cast<int>(geometry.groups),
          .stride = pair_of(geometry.stride),
          .dilation = pair_of(geometry.dilation),
          .padding = pair_of(geometry.padding)};
}

}  // namespace highway_ext::conv
