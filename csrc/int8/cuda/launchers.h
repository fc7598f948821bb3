// The host functions that launch the int8 kernels. convolve.cpp picks among them.
#pragma once

#include "int8/cuda/paths.h"
#include "int8/cuda/plan.h"
#include "int8/cuda/tensor_map.h"

namespace highway_ext::int8::cuda {

// Asserts that no int32 output of the convolution before it was out of range.
void check_sums(const std::byte* prepared, const Context& context);

// These copy any layout to channels-last and back. Its pixels are whole vectors, with no gaps.
void to_channels_last(const TypedImages& from, const TypedImages& to, const Context& context);
void from_channels_last(const TypedImages& from, const TypedImages& to, const Context& context);

// Copies the input for the folded filter, with the padding at its left and right.
void fold_columns(const ConvolveArgs& args, const TypedImages& to, const Context& context);

// Returns an int32 for each output pixel: the sum of its window, less the input's zero point. The
// input must suit the dense kernels.
std::shared_ptr<void> sum_windows(const ConvolveArgs& args, const Layout& layout,
                                  const Context& context);

// A stem's input may have any layout. The other kernels need channels-last input, in aligned runs.
void convolve_stem(const ConvolveArgs& args, const Layout& layout, const Context& context);
void convolve_depthwise(const ConvolveArgs& args, const Layout& layout, const Context& context);
// `tile` is an index in kTiles.
void convolve_gathered(const ConvolveArgs& args, const Layout& layout, int tile,
                       const int32_t* window_sums, const Context& context);
void convolve_split(const ConvolveArgs& args, const Layout& layout, int tile,
                    const int32_t* window_sums, const Context& context);
void convolve_hopper(const ConvolveArgs& args, const Layout& layout, const HopperPlan& plan,
                     const CUtensorMap& strips, const int32_t* window_sums, const Context& context);

}  // namespace highway_ext::int8::cuda
