// The instrumentable convolution on a GPU.
//
// Tools that instrument binaries find a kernel by its name and hook only plain launches. So every
// kernel here has a short C name, and is launched with no attributes.
#pragma once

#include <cuda_runtime_api.h>

#include "conv/cuda/plan.h"

namespace highway_ext::conv::cuda {

// Where a step's input lies from the window's first pixel, and which of the window's rows and
// columns must be inside the image for it to exist: one bit for each.
struct alignas(8) Step {
  uint32_t offset;  // in bytes
  uint32_t needs;
};

// No pixel meets this need. It marks the steps that pad the last stage, and pixels past the end.
inline constexpr uint32_t kNever = 1u << kMaxRowsAndColumns;

// The filter as the tiled kernel reads it, in the sums' type. Its steps are padded to whole stages,
// and its channels to whole tiles. The steps that pad it are loaded, but never multiplied.
struct PackedFilter {
  void* weights;  // [groups, steps, channels]
  Step* table;    // [steps], and room for a stage more, which is read ahead but not used
  int steps, channels;
};

void pack_filter(const ConvolveArgs& args, const PackedFilter& packed, cudaStream_t stream);
void copy_to_planes(Dtype dtype, const Images& from, const Images& to, cudaStream_t stream);
void convolve_tiled(const ConvolveArgs& args, const PackedFilter& packed, Kernel kernel,
                    cudaStream_t stream);
void convolve_directly(const ConvolveArgs& args, cudaStream_t stream);

}  // namespace highway_ext::conv::cuda
