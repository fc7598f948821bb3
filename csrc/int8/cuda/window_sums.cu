// Sums each output's window of the input, which a weight's zero point multiplies.
//
// One kernel sums each input pixel's channels: a few lanes share a pixel, and each takes several
// pixels so that enough loads are in flight. The next adds up those sums under each window.
#include "common/cuda/launch.cuh"
#include "int8/cuda/epilogue.cuh"
#include "int8/cuda/launchers.h"

namespace highway_ext::int8::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kPixelsOfLane = 4;

struct Params {
  Problem problem;
  Divisor width, height;  // the input's
  int pixels, lane_bits;
  int32_t *pixel_sums, *window_sums;
};

// Sums the first `count` bytes of a vector, as uint8 after `flip`.
__device__ int sum_of(const Vector<uint32_t, 4>& vector, uint32_t flip, int count, int sum) {
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    const uint32_t ones = __funnelshift_lc(0x01010101u, 0, max(8 * (count - 4 * word), 0));
    sum = ptx::dp4a<false>(vector[word] ^ flip, ones, sum);
  }
  return sum;
}

__global__ void __launch_bounds__(kThreads)
    sum_pixels_kernel(const HIGHWAY_GRID_CONSTANT Params params) {
  const TypedImages& input = params.problem.input;
  const int lanes = 1 << params.lane_bits, lane = threadIdx.x & (lanes - 1);
  const int step = kThreads >> params.lane_bits;
  const int first = blockIdx.x * step * kPixelsOfLane + (threadIdx.x >> params.lane_bits);
  const std::byte* sources[kPixelsOfLane];
#pragma unroll
  for (int i = 0; i < kPixelsOfLane; ++i) {
    const auto [row, x] = params.width.divide(min(first + i * step, params.pixels - 1));
    const auto [image, y] = params.height.divide(row);
    sources[i] = input.data + input.index(image, 0, y, x);
  }
  ptx::griddepcontrol_launch_and_wait();

  const int origin = params.problem.constants().input_zero_point - lowest(input.type);
  int sums[kPixelsOfLane]{};
#pragma unroll 1
  for (int channel = lane * kVectorBytes; channel < input.channels;
       channel += lanes * kVectorBytes) {
#pragma unroll
    for (int i = 0; i < kPixelsOfLane; ++i) {
      sums[i] = sum_of(*reinterpret_cast<const Vector<uint32_t, 4>*>(sources[i] + channel),
                       in_every_byte(lowest(input.type)), input.channels - channel, sums[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < kPixelsOfLane; ++i) {
    for (int gap = 1; gap < lanes; gap *= 2) sums[i] += __shfl_xor_sync(~0u, sums[i], gap);
    if (lane == 0 && first + i * step < params.pixels) {
      params.pixel_sums[first + i * step] = sums[i] - origin * input.channels;
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    sum_windows_kernel(const HIGHWAY_GRID_CONSTANT Params params) {
  const Problem& problem = params.problem;
  const Filter& filter = problem.filter;
  const TypedImages& input = problem.input;
  const int number = blockIdx.x * kThreads + threadIdx.x;
  const Pixel pixel = Pixel::numbered(number, problem);
  ptx::griddepcontrol_launch_and_wait();
  if (pixel.image >= input.batch) return;
  int sum = 0;
#pragma unroll 3
  for (int row = 0; row < filter.size.y; ++row) {
    const unsigned y = pixel.y * filter.stride.y - problem.padding.y + row * filter.dilation.y;
#pragma unroll 3
    for (int column = 0; column < filter.size.x; ++column) {
      const unsigned x = pixel.x * filter.stride.x - problem.padding.x + column * filter.dilation.x;
      const bool inside = y < input.height && x < input.width;
      sum += inside ? params.pixel_sums[(pixel.image * input.height + y) * input.width + x] : 0;
    }
  }
  params.window_sums[number] = sum;
}

}  // namespace

std::shared_ptr<void> sum_windows(const ConvolveArgs& args, const Layout& layout,
                                  const Context& context) {
  const TypedImages &input = args.input, &output = args.output;
  const int pixels = input.batch * input.height * input.width;
  const int windows = output.batch * output.height * output.width;
  const bool are_pixels = args.filter.taps() == 1 && args.padding.y == 0 && args.padding.x == 0 &&
                          args.filter.stride.y == 1 && args.filter.stride.x == 1 &&
                          windows == pixels;
  const size_t ahead = are_pixels ? 0 : windows;
  std::shared_ptr<void> memory = context.allocate((ahead + pixels) * sizeof(int32_t));
  auto* const sums = static_cast<int32_t*>(memory.get());
  Params params{Problem(args, layout, kVectorBytes),
                Divisor(input.width),
                Divisor(input.height),
                pixels,
                0,
                sums + ahead,
                sums};
  while (params.lane_bits < 5 && 2 * kVectorBytes << params.lane_bits <= input.channels) {
    ++params.lane_bits;
  }
  Launch(ceil_div(pixels, kPixelsOfLane * kThreads >> params.lane_bits), kThreads, context.stream)
      .with_dependent_launch()
      .run(sum_pixels_kernel, params);
  if (are_pixels) return memory;
  Launch(ceil_div(windows, kThreads), kThreads, context.stream)
      .with_dependent_launch()
      .run(sum_windows_kernel, params);
  return memory;
}

}  // namespace highway_ext::int8::cuda
