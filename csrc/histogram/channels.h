// The two functions that existing style-transfer scripts call. Dimension 0 is channels and the rest
// are samples; a 1-D tensor is one channel.
#pragma once

#include <ATen/core/Tensor.h>

namespace highway_ext::histogram {

// Returns float32 counts [channels, bins], between each channel's own extremes.
at::Tensor count_channels(const at::Tensor& tensor, int64_t bins);

// Overwrites each sample with the index of its matched bin, divided by the number of bins.
void match_channels(const at::Tensor& features, const at::Tensor& counts);

}  // namespace highway_ext::histogram
