// The host functions that launch the instrumentable convolution's kernels.
//
// Tools that instrument binaries find a kernel by its name, and hook only plain launches. So every
// kernel here has a short C name, and is launched with no attributes.
#pragma once

#include <cuda_runtime_api.h>

#include "conv/cuda/plan.h"

namespace highway_ext::conv::cuda {

// Describes one step's input. `offset` is its distance from the window's first pixel. `needs` has a
// bit for the filter row and a bit for the filter column, both of which must lie inside the image.
struct alignas(8) Step {
  uint32_t offset;  // in bytes
  uint32_t needs;
};

// No pixel satisfies this bit. It marks the steps that pad the last stage, and pixels past the end.
inline constexpr uint32_t kNever = 1u << kMaxRowsAndColumns;

// The filter as the tiled kernel reads it, in the accumulator type. Its steps are padded to whole
// stages, and its channels to whole tiles. The padding steps are loaded, but never multiplied.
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
