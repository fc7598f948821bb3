// The host functions that launch the int8 kernels. convolve.cpp picks among them.
#pragma once

#include "int8/cuda/paths.h"
#include "int8/cuda/plan.h"

namespace highway_ext::int8::cuda {

// Asserts that no int32 output of the convolution before it was out of range.
void check_sums(const std::byte* prepared, const Context& context);

// Copies any layout to dense channels-last, with zeros in the channels that `from` lacks.
void to_channels_last(const TypedImages& from, const TypedImages& to, const Context& context);

// A stem's input may have any layout. The other kernels need channels-last input, in aligned runs.
void convolve_stem(const ConvolveArgs& args, const Layout& layout, const Context& context);
void convolve_depthwise(const ConvolveArgs& args, const Layout& layout, const Context& context);
void convolve_gathered(const ConvolveArgs& args, const Layout& layout, Tier tier,
                       const Context& context);
void convolve_hopper(const ConvolveArgs& args, const Layout& layout, const HopperPlan& plan,
                     const Context& context);

}  // namespace highway_ext::int8::cuda
