// A block sums a few vectors of channels over one whole image. Its lanes run along those vectors,
// and then along the pixels. Lanes with the same vector add up by shuffles, and warps by atomics in
// shared memory. The sums are integers, so their order does not matter.
#include "common/cuda/context.h"
#include "common/cuda/launch.cuh"
#include "common/cuda/ptx.cuh"
#include "int8/layers/cuda/global_pool.h"
#include "int8/layers/plan.h"

namespace highway_ext::int8::layers::cuda {
namespace {

constexpr int kVector = 16, kLoads = 4, kMostThreads = 512;
constexpr int kVectors = 2, kChannels = kVectors * kVector;  // of a block
// Up to this many pixels, a thread for each word of channels is as quick.
constexpr int kFewPixels = 32;

struct Params {
  AveragePool<kVector, kLoads> reader;
  AveragePool<1, 1> writer;
  Divisor blocks;  // of an image
  int pixels;
};

__global__ void __launch_bounds__(kMostThreads, 2)
    global_pool_kernel(const HIGHWAY_GRID_CONSTANT Params params) {
  __shared__ int totals[kChannels];
  const AveragePoolArgs& args = params.reader.args;
  const auto [image, block] = params.blocks.divide(blockIdx.x);
  const int vector = threadIdx.x % kVectors, channel = block * kChannels + vector * kVector;
  const uint32_t pitch = params.reader.grid.pitch;
  if (threadIdx.x < kChannels) totals[threadIdx.x] = 0;
  __syncthreads();
  ptx::griddepcontrol_launch_and_wait();

  int sums[kVector]{};
  const int end = channel < args.input.channels ? params.pixels : 0;
#pragma unroll 2
  for (int pixel = threadIdx.x / kVectors * kLoads; pixel < end;
       pixel += blockDim.x / kVectors * kLoads) {
    params.reader.add_pixels(sums, (image * params.pixels + pixel) * pitch + channel, end - pixel);
  }
  // Each exchange halves the sums that a lane is left with, so the last leaves it one.
  int own = 0;
#pragma unroll
  for (int count = kVector / 2, gap = kVectors; count > 0; count /= 2, gap *= 2) {
    const bool upper = threadIdx.x & gap;
    own += upper ? count : 0;
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const int sent = upper ? sums[i] : sums[i + count];
      sums[i] = (upper ? sums[i + count] : sums[i]) + __shfl_xor_sync(~0u, sent, gap);
    }
  }
  static_assert(kChannels == kWarpSize);
  atomicAdd(&totals[vector * kVector + own], sums[0]);
  __syncthreads();

  const int result = block * kChannels + threadIdx.x;
  if (threadIdx.x >= kChannels || result >= args.output.channels) return;
  params.writer.finish({totals[threadIdx.x]}, {0, 1, 1}, {0, params.pixels, params.pixels},
                       image * static_cast<uint32_t>(args.output.column_stride) + result);
}

}  // namespace

bool suits_blocks(const AveragePoolArgs& args) {
  return args.adaptive && args.output.height == 1 && args.output.width == 1 &&
         args.input.height * args.input.width > kFewPixels && splits_into(kVector, args.input);
}

void average_in_blocks(const AveragePoolArgs& args, const CudaContext& context) {
  const int pixels = args.input.height * args.input.width;
  const int blocks = ceil_div(args.input.channels, kChannels);
  const int threads = round_up(ceil_div(pixels, 2 * kLoads) * kVectors, kWarpSize);
  Launch(args.input.batch * blocks, std::min(threads, kMostThreads), context.stream)
      .with_dependent_launch()
      .run(global_pool_kernel, Params{{args}, {args}, Divisor(blocks), pixels});
}

}  // namespace highway_ext::int8::layers::cuda
