// The int8 convolution on a GPU. `convolve` picks one of the kernels that are declared after it.
#pragma once

#include <cuda_runtime_api.h>

#include "int8/cuda/plan.h"

namespace highway_ext::int8::cuda {

struct Context {
  cudaStream_t stream;
  Device device;               // a test may have lowered its tier
  std::optional<int> columns;  // that a test demands of the Hopper kernel
  bool cramped;                // for tests: even a small input is copied in several slabs
  Allocate allocate;
};

struct Kernel {
  Kind kind;
  Tier tier;
};

void prepare(const PrepareArgs& args, const Context& context);

// Asserts that no int32 output of the convolution before it was out of range.
void check_sums(const std::byte* prepared, const Context& context);

// Returns the kernel that ran.
Kernel convolve(const ConvolveArgs& args, const Context& context);

// Copies any layout to dense channels-last, with zeros in the channels that `from` lacks.
void stage(const TypedImages& from, const TypedImages& to, const Context& context);

// A stem's input may have any layout. The others' is channels-last, in aligned runs.
void convolve_stem(const ConvolveArgs& args, const Layout& layout, const Context& context);
void convolve_depthwise(const ConvolveArgs& args, const Layout& layout, const Context& context);
void convolve_gathered(const ConvolveArgs& args, const Layout& layout, Tier tier,
                       const Context& context);
void convolve_hopper(const ConvolveArgs& args, const Layout& layout, const HopperPlan& plan,
                     const Context& context);

}  // namespace highway_ext::int8::cuda
