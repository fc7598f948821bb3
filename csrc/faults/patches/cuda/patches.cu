// A thread takes a slice of one wanted pixel's channels. Lanes are neighbouring pixels, so the
// accesses to a channel are coalesced. Threads share only the bounding boxes, which they grow with
// atomics. Each launch has at least one pixel and one channel to do.
#include <algorithm>

#include "common/cuda/context.h"
#include "common/cuda/launch.cuh"
#include "common/cuda/tier.cuh"
#include "faults/patches/pixel.h"

namespace highway_ext::faults::patches::cuda {
namespace {

constexpr int kThreads = 128;
// A thread copies this many values, which is enough to pay for its search for the pixel's version.
constexpr int kGatherValues = 128;
// A comparison usually stops at its first channels, so slices are long. They bound the worst case.
constexpr int kCompareChannels = 256;
constexpr int kMostSlices = 65535;

__device__ int own_pixel() { return blockIdx.x * kThreads + threadIdx.x; }

__device__ Channels own_channels(const Patches& patches, int slice) {
  const int first = blockIdx.y * slice;
  return {first, min(first + slice, patches.clean.channels)};
}

template <typename Bits>
__global__ void __launch_bounds__(kThreads)
    gather_patches(const HIGHWAY_GRID_CONSTANT GatherArgs args, int slice) {
  if (own_pixel() >= args.output.batch * args.output.width) return;
  gather_pixel<Bits>(args, own_pixel(), own_channels(args.patches, slice));
}

template <typename Bits>
__global__ void __launch_bounds__(kThreads)
    compare_patches(const HIGHWAY_GRID_CONSTANT CompareArgs args, int slice) {
  if (own_pixel() >= args.pixels) return;
  compare_pixel<Bits>(args, own_pixel(), own_channels(args.patches, slice),
                      [](int& extent, int value) {
                        if (__ldcg(&extent) < value) atomicMax(&extent, value);
                      });
}

template <typename Args>
void launch(void (*kernel)(Args, int), const Args& args, int pixels, int slice,
            cudaStream_t stream) {
  const int channels = args.patches.clean.channels;
  slice = round_up(std::max(slice, ceil_div(channels, kMostSlices)), kRun);
  Launch(dim3(ceil_div(pixels, kThreads), ceil_div(channels, slice)), kThreads, stream)
      .run(kernel, args, slice);
}

}  // namespace

void gather(const GatherArgs& args, const CudaContext& context) {
  with_bits(args.patches.element_bytes, [&](auto bits) {
    launch(gather_patches<decltype(bits)>, args, args.output.batch * args.output.width,
           kGatherValues / args.window.taps(), context.stream);
  });
}

void compare(const CompareArgs& args, const CudaContext& context) {
  with_bits(args.patches.element_bytes, [&](auto bits) {
    launch(compare_patches<decltype(bits)>, args, args.pixels, kCompareChannels, context.stream);
  });
}

}  // namespace highway_ext::faults::patches::cuda
