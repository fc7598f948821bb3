// The mean squared distance that HistogramLoss takes.
#pragma once

#include <ATen/core/Tensor.h>

namespace highway_ext::histogram {

// Gives what at::mse_loss does, with fewer launches for dense float32 tensors on a GPU.
at::Tensor mean_squared_distance(const at::Tensor& x, const at::Tensor& target);

}  // namespace highway_ext::histogram
