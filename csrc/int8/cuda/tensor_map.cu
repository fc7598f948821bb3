#include <cudaTypedefs.h>

#include "common/cuda/launch.cuh"
#include "int8/cuda/tensor_map.h"

namespace highway_ext::int8::cuda {
namespace {

// The function is looked up at run time, so that the library loads on a machine without a driver.
PFN_cuTensorMapEncodeIm2col_v12000 find_encoder() {
  void* function = nullptr;
  cudaDriverEntryPointQueryResult result{};
#if CUDART_VERSION >= 12050
  const cudaError_t status = cudaGetDriverEntryPointByVersion("cuTensorMapEncodeIm2col", &function,
                                                              12000, cudaEnableDefault, &result);
#else
  const cudaError_t status =
      cudaGetDriverEntryPoint("cuTensorMapEncodeIm2col", &function, cudaEnableDefault, &result);
#endif
  check_cuda(status == cudaSuccess && !function ? cudaErrorSymbolNotFound : status,
             "looking for cuTensorMapEncodeIm2col");
  return reinterpret_cast<PFN_cuTensorMapEncodeIm2col_v12000>(function);
}

int driver_version() {
  int version = 0;
  check_cuda(cudaDriverGetVersion(&version), "reading the driver's version");
  return version;
}

// The CUDA runtime gives a new thread its context on demand, but a driver call does not.
void bind_context() {
  int index = 0;
  check_cuda(cudaGetDevice(&index), "finding the current device");
  check_cuda(cudaSetDevice(index), "giving a thread its context");
}

}  // namespace

CUtensorMap map_strips(const ConvolveArgs& args, const Layout& layout, const HopperPlan& plan) {
  static const auto encode = find_encoder();
  static const bool errs_on_small_tensors = driver_version() <= 13010;
  const TypedImages& input = args.input;
  const Pair stride = args.filter.stride;
  const auto wide = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  const cuuint64_t sizes[]{wide(round_up(input.channels, kVectorBytes)), wide(input.width),
                           wide(input.height), wide(input.batch)};
  const cuuint64_t strides[]{wide(input.column_stride), wide(input.row_stride),
                             wide(input.batch_stride)};
  // TMA's bounding box: where the first tap lies for the first and the last position, relative to
  // the image's first and last pixels.
  const int first[]{-args.padding.x, -args.padding.y};
  const int last[]{first[0] + (plan.pitch - 1) * stride.x - (input.width - 1),
                   first[1] + (args.output.height - 1) * stride.y - (input.height - 1)};
  const cuuint32_t steps[]{1, static_cast<cuuint32_t>(stride.x), static_cast<cuuint32_t>(stride.y),
                           1};
  const CUtensorMapSwizzle swizzle = layout.chunk == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : layout.chunk == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                          : CU_TENSOR_MAP_SWIZZLE_32B;
  CUtensorMap map;
  const auto describe = [&] {
    return encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 4, input.data, sizes, strides, first, last,
                  layout.chunk, plan.strip_pixels, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = describe();
  if (status != CUDA_SUCCESS) {
    bind_context();
    status = describe();
  }
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("highway_ext: CUDA driver error " + std::to_string(status) +
                             " while describing a convolution's input");
  }
  // Drivers up to 13.1 set a bit that is wrong for a tensor under 128 KB. CUTLASS clears it too.
  const int64_t bytes =
      input.index(input.batch - 1, input.channels, input.height - 1, input.width - 1);
  if (errs_on_small_tensors && bytes < 128 << 10) map.opaque[1] &= ~(cuuint64_t{1} << 21);
  return map;
}

}  // namespace highway_ext::int8::cuda
