// A block takes a few pixels, along threadIdx.x, and deals their runs out along threadIdx.y. The
// shares meet in shared memory, a round of them at a time, where the first thread of each pixel
// adds them in order. One barrier says that a round's shares are written, and one that they are
// read.
#include "common/arithmetic.h"
#include "common/cuda/context.h"
#include "common/cuda/launch.cuh"
#include "common/cuda/numeric.cuh"
#include "common/cuda/tier.cuh"
#include "common/divisor.h"
#include "faults/checksums/args.h"

namespace highway_ext::faults::checksums::cuda {
namespace {

constexpr int kThreads = 256, kSharesARound = 2048;
constexpr int kFewestPixels = 8;  // in a block: one sector of float32
constexpr int kBlocksAMultiprocessor = 6;

struct Params {
  CheckArgs args;
  Divisor width, height;
  int runs, shares;
  bool input_has_vectors, output_has_vectors;
};

// As __ldg, which old toolkits lack for bfloat16 before Ampere.
template <typename T>
__device__ T read_only(const T* address) {
  using Loaded = std::conditional_t<sizeof(T) == 2, uint16_t, T>;
  return bit_cast<T>(__ldg(reinterpret_cast<const Loaded*>(address)));
}

// Calls `use(i, value)` for a run's values in order. A whole run's loads are in flight together.
template <typename T, typename Use>
__device__ void visit_run(const T* first, int64_t stride, int run, bool has_vectors, Use use) {
  if (has_vectors) {
    const auto values = *reinterpret_cast<const Packed<T, kMostRun>*>(first);
#pragma unroll
    for (int i = 0; i < kMostRun; ++i) use(i, values[i]);
  } else {
    T values[kMostRun]{};
#pragma unroll
    for (int i = 0; i < kMostRun; ++i, first += stride) {
      if (i < run) values[i] = read_only(first);
      if (i % 4 == 3 && i + 1 >= run) break;
    }
#pragma unroll
    for (int i = 0; i < kMostRun; ++i) {
      if (i < run) use(i, to_acc(values[i]));
      if (i % 4 == 3 && i + 1 >= run) break;
    }
  }
}

// kRun is the length of a run if it is known at compile time, or else 0.
template <typename T, int kRun>
__device__ Share<AccType<T>> input_share(const Params& params, int image, Pair pixel, int number) {
  using Sum = AccType<T>;
  const CheckArgs& args = params.args;
  const Images& input = args.input;
  const int run = kRun > 0 ? kRun : args.run, first_tap = number * args.taps.y * args.taps.x;
  const auto* slack = static_cast<const Sum*>(args.slack) + first_tap;
  const auto* expected = static_cast<const Sum*>(args.expected) + int64_t{first_tap} * run;
  const T* plane = reinterpret_cast<const T*>(input.data) + input.index(image, number * run, 0, 0);
  Share<Sum> share{};
#pragma unroll 1
  for (int row = 0; row < args.taps.y; ++row) {
    const unsigned y = pixel.y * args.stride.y - args.padding.y + row * args.dilation.y;
#pragma unroll 1
    for (int column = 0; column < args.taps.x; ++column, ++slack, expected += run) {
      const unsigned x = pixel.x * args.stride.x - args.padding.x + column * args.dilation.x;
      if (y >= input.height || x >= input.width) continue;
      Vector<Sum, kMostRun> weights;
      if constexpr (kRun > 0) weights = *reinterpret_cast<const Vector<Sum, kMostRun>*>(expected);
      Sum peak = 0;
      visit_run(plane + y * input.row_stride + x * input.column_stride, input.channel_stride, run,
                kRun > 0 && params.input_has_vectors, [&](int i, Sum value) {
                  const Sum weight = kRun > 0 ? weights[i] : __ldg(expected + i);
                  share.difference = fma(value, weight, share.difference);
                  peak = fmax(peak, fabs(value));
                });
      share.slack = fma(peak, __ldg(slack), share.slack);
    }
  }
  return share;
}

template <typename T>
__device__ Share<AccType<T>> output_share(const Params& params, int image, Pair pixel, int number) {
  using Sum = AccType<T>;
  const CheckArgs& args = params.args;
  const Images& output = args.output;
  const T* first = reinterpret_cast<const T*>(output.data) +
                   output.index(image, number * args.output_run, pixel.y, pixel.x);
  Sum sum = 0, size = 0;
  visit_run(first, output.channel_stride, args.output_run, params.output_has_vectors,
            [&](int, Sum value) { sum += value, size += fabs(value); });
  if constexpr (sizeof(T) > 2) return {-sum, 0};
  return {-sum, unfused_product(size, static_cast<const Sum*>(args.constants)[kNarrowing])};
}

template <typename T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 2 : 4)
    highway_checksum(const HIGHWAY_GRID_CONSTANT Params params) {
  using Own = Share<AccType<T>>;
  __shared__ Own shares[kSharesARound];
  const CheckArgs& args = params.args;
  const auto [line, x] = params.width.divide(blockIdx.x * blockDim.x + threadIdx.x);
  const auto [image, y] = params.height.divide(line);
  const bool exists = image < args.output.batch;
  const int round = kSharesARound / blockDim.x;

  Own total{};
  for (int first = 0; first < params.shares; first += round) {
    const int count = exists ? min(round, params.shares - first) : 0;
    if (first > 0) __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.y; i < count; i += blockDim.y) {
      const int number = first + i;
      shares[i * blockDim.x + threadIdx.x] =
          number >= params.runs  ? output_share<T>(params, image, {y, x}, number - params.runs)
          : args.run == kMostRun ? input_share<T, kMostRun>(params, image, {y, x}, number)
                                 : input_share<T, 0>(params, image, {y, x}, number);
    }
    __syncthreads();
    if (threadIdx.y > 0) continue;
#pragma unroll 8
    for (int i = 0; i < count; ++i) {
      const Own share = shares[i * blockDim.x + threadIdx.x];
      total.difference += share.difference, total.slack += share.slack;
    }
  }
  if (exists && threadIdx.y == 0 && raises_alarm(args, total)) args.alarms[image] = true;
}

bool has_vectors(const Images& images, int run, Dtype dtype) {
  const auto is_whole = [&](int size, int64_t stride) {
    return size == 1 || stride * size_of(dtype) % 16 == 0;
  };
  return run == kMostRun && images.channel_stride == 1 &&
         reinterpret_cast<uintptr_t>(images.data) % 16 == 0 &&
         is_whole(images.batch, images.batch_stride) &&
         is_whole(images.height, images.row_stride) && is_whole(images.width, images.column_stride);
}

}  // namespace

void check(const CheckArgs& args, const CudaContext& context) {
  const Images& output = args.output;
  const Params params{args,
                      Divisor(output.width),
                      Divisor(output.height),
                      args.runs(),
                      args.runs() + args.output_runs(),
                      has_vectors(args.input, args.run, args.dtype),
                      has_vectors(output, args.output_run, args.dtype)};
  // A block takes fewer pixels until there are enough blocks, or a thread for each share.
  const int pixels = output.batch * output.height * output.width;
  const int enough = kBlocksAMultiprocessor * current_device().multiprocessors;
  int across = kThreads;
  while (across > kFewestPixels && pixels / across < enough && kThreads / across < params.shares) {
    across /= 2;
  }
  dispatch_dtype(args.dtype, [&](auto element) {
    Launch(ceil_div(pixels, across), dim3(across, kThreads / across), context.stream)
        .run(highway_checksum<decltype(element)>, params);
  });
}

}  // namespace highway_ext::faults::checksums::cuda
