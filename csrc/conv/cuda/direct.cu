// Convolution straight from global memory. It takes any geometry, and is the fastest for depthwise
// layers. A thread runs the chains of a few outputs, one above another, and threads follow the
// output's order in memory.
#include "conv/cuda/chain.cuh"

namespace highway_ext::conv::cuda {

constexpr int kDirectThreads = 256;
constexpr int kDirectRows = 4;

// A block is `lanes` wide along the output's fast dimension, and `lines` high along its slow one.
struct DirectParams {
  ConvolveArgs args;
  bool channels_last, has_huge_planes;
  Divisor blocks_across, width, row_tiles, group_outputs;
};

namespace {

// A coordinate that may lie in the padding.
template <typename Offset>
struct Coordinate {
  bool exists;
  Offset bytes;  // from the plane's first pixel

  __device__ Coordinate(unsigned place, unsigned size, int64_t stride_bytes)
      : exists(place < size), bytes(place * static_cast<Offset>(stride_bytes)) {}
};

// kWidth is the filter's width if it is known at compile time, or else 0. Offset is an integer type
// that can hold any byte offset within one plane of the input.
template <typename T, int kWidth, typename Offset>
__device__ void run_chains(const ConvolveArgs& args, const T* input, const T* weight, int top,
                           int left, AccType<T> (&sums)[kDirectRows]) {
  const Images &images = args.input, &filter = args.weight;
#pragma unroll 1
  for (int channel = 0; channel < filter.channels; ++channel) {
    const T* taps = weight;
#pragma unroll 1
    for (int y = 0; y < filter.height; ++y, taps += filter.row_stride) {
      const T* tap = taps;
#pragma unroll(kWidth > 0 ? kWidth : 2)
      for (int x = 0; x < (kWidth > 0 ? kWidth : filter.width); ++x, tap += filter.column_stride) {
        const Coordinate<Offset> column(left + x * args.dilation.x, images.width,
                                        images.column_stride * sizeof(T));
        const AccType<T> factor = to_acc(*tap);
#pragma unroll
        for (int row = 0; row < kDirectRows; ++row) {
          const Coordinate<Offset> line(top + row * args.stride.y + y * args.dilation.y,
                                        images.height, images.row_stride * sizeof(T));
          const auto* pixel = reinterpret_cast<const T*>(reinterpret_cast<const std::byte*>(input) +
                                                         (line.bytes + column.bytes));
          sums[row] = fma(line.exists && column.exists ? to_acc(*pixel) : 0, factor, sums[row]);
        }
      }
    }
    input += images.channel_stride, weight += filter.channel_stride;
  }
}

template <typename T>
__device__ void convolve_rows(const DirectParams& params) {
  const ConvolveArgs& args = params.args;
  const auto [down, across] = params.blocks_across.divide(blockIdx.x);
  const int fast = across * blockDim.x + threadIdx.x, slow = down * blockDim.y + threadIdx.y;
  const int channel = params.channels_last ? fast : slow;
  const auto [line, x] = params.width.divide(params.channels_last ? slow : fast);
  const auto [image, row_tile] = params.row_tiles.divide(line);
  if (channel >= args.output.channels || image >= args.output.batch) return;

  const int y = row_tile * kDirectRows;
  const int top = y * args.stride.y - args.padding.y, left = x * args.stride.x - args.padding.x;
  const int first_input = params.group_outputs.divide(channel).quotient * args.weight.channels;
  const T* input = elements<T>(args.input) + args.input.index(image, first_input, 0, 0);
  const T* weight = elements<T>(args.weight) + channel * args.weight.batch_stride;
  AccType<T> sums[kDirectRows]{};
  if (params.has_huge_planes) {
    run_chains<T, 0, uint64_t>(args, input, weight, top, left, sums);
  } else if (args.weight.width == 3) {
    run_chains<T, 3, uint32_t>(args, input, weight, top, left, sums);
  } else {
    run_chains<T, 0, uint32_t>(args, input, weight, top, left, sums);
  }
  const AccType<T> bias = bias_of<T>(args, channel);
  T* output = elements<T>(args.output) + args.output.index(image, channel, y, x);
#pragma unroll
  for (int row = 0; row < kDirectRows; ++row, output += args.output.row_stride) {
    if (y + row < args.output.height) *output = from_acc<T>(sums[row] + bias);
  }
}

}  // namespace

#define HIGHWAY_DEFINE(name, T)                                                       \
  extern "C" __global__ void __launch_bounds__(kDirectThreads, 4)                     \
      highway_conv_##name##_direct(const HIGHWAY_GRID_CONSTANT DirectParams params) { \
    convolve_rows<T>(params);                                                         \
  }
HIGHWAY_FOR_EACH_DTYPE(HIGHWAY_DEFINE)

void convolve_directly(const ConvolveArgs& args, cudaStream_t stream) {
#define HIGHWAY_LIST(name, T) highway_conv_##name##_direct,
  const KernelFunction<DirectParams> kernels[]{HIGHWAY_FOR_EACH_DTYPE(HIGHWAY_LIST)};
  const Images& output = args.output;
  const int row_tiles = ceil_div(output.height, kDirectRows);
  const int places = output.batch * row_tiles * output.width;
  const bool channels_last = output.channel_stride == 1 && output.channels > 1;
  const int fast = channels_last ? output.channels : places;
  const int slow = channels_last ? places : output.channels;
  // A line is a power of two wide, and no wider than a warp if that would leave many lanes idle.
  int lanes = kDirectThreads;
  while (lanes > 1 && (lanes / 2 >= fast || (lanes > kWarpSize && fast < 8 * lanes))) lanes /= 2;
  const int64_t plane = args.input.index(0, 0, args.input.height - 1, args.input.width - 1);
  const int lines = kDirectThreads / lanes;
  const int across = ceil_div(fast, lanes);
  DirectParams params{args};
  params.channels_last = channels_last;
  params.has_huge_planes = plane > UINT32_MAX / size_of(args.dtype);
  params.blocks_across = Divisor(across);
  params.width = Divisor(output.width);
  params.row_tiles = Divisor(row_tiles);
  params.group_outputs = Divisor(output.channels / args.groups);
  launch_plainly(kernels[static_cast<int>(args.dtype)], int64_t{across} * ceil_div(slow, lines),
                 dim3(lanes, lines), stream, params);
}

}  // namespace highway_ext::conv::cuda
