// Convolution straight from global memory. It takes any geometry, and is the fastest for depthwise
// layers. A thread runs the chains of a few outputs, one above another, and threads follow the
// output's order in memory.
#include "conv/cuda/chain.cuh"

namespace highway_ext::conv::cuda {

constexpr int kDirectThreads = 256;
constexpr int kDirectRows = 4;

// A block has a few `lines` of the output's slow dimension, and `lanes` of its fast one.
struct DirectParams {
  Args args;
  bool channels_last;
  Divisor blocks_across, width, bands, group_outputs;
};

namespace {

// kSize is the filter's size if it is known and square, or else 0.
template <typename T, int kSize>
__device__ void run_chains(const Args& args, const T* input, const T* weight, int top, int left,
                           Wide<T> (&sums)[kDirectRows]) {
  const Images &images = args.input, &filter = args.weight;
#pragma unroll 1
  for (int channel = 0; channel < filter.channels; ++channel) {
    const T *input_row = input, *weight_row = weight;
#pragma unroll(kSize > 0 ? kSize : 1)
    for (int y = 0; y < (kSize > 0 ? kSize : filter.height); ++y) {
      const T *column = input_row, *tap = weight_row;
#pragma unroll(kSize > 0 ? kSize : 2)
      for (int x = 0; x < (kSize > 0 ? kSize : filter.width); ++x) {
        const bool column_exists = static_cast<unsigned>(left + x * args.dilation.x) < images.width;
        const Wide<T> factor = to_sum(*tap);
        const T* pixel = column;
#pragma unroll
        for (int row = 0; row < kDirectRows; ++row, pixel += args.stride.y * images.row_stride) {
          const unsigned line = top + row * args.stride.y + y * args.dilation.y;
          sums[row] =
              fma(column_exists && line < images.height ? to_sum(*pixel) : 0, factor, sums[row]);
        }
        column += args.dilation.x * images.column_stride, tap += filter.column_stride;
      }
      input_row += args.dilation.y * images.row_stride, weight_row += filter.row_stride;
    }
    input += images.channel_stride, weight += filter.channel_stride;
  }
}

template <typename T>
__device__ void convolve_rows(const DirectParams& params) {
  const Args& args = params.args;
  const auto [down, across] = params.blocks_across.divide(blockIdx.x);
  const int fast = across * blockDim.x + threadIdx.x, slow = down * blockDim.y + threadIdx.y;
  const int channel = params.channels_last ? fast : slow;
  const auto [line, x] = params.width.divide(params.channels_last ? slow : fast);
  const auto [image, band] = params.bands.divide(line);
  if (channel >= args.output.channels || image >= args.output.batch) return;

  const int y = band * kDirectRows;
  const int top = y * args.stride.y - args.padding.y, left = x * args.stride.x - args.padding.x;
  const int first_input = params.group_outputs.divide(channel).quotient * args.weight.channels;
  const T* input = elements<T>(args.input) + args.input.index(image, first_input, top, left);
  const T* weight = elements<T>(args.weight) + channel * args.weight.batch_stride;
  Wide<T> sums[kDirectRows]{};
  if (args.weight.height == 3 && args.weight.width == 3) {
    run_chains<T, 3>(args, input, weight, top, left, sums);
  } else {
    run_chains<T, 0>(args, input, weight, top, left, sums);
  }
  const Wide<T> bias = bias_of<T>(args, channel);
  T* output = elements<T>(args.output) + args.output.index(image, channel, y, x);
#pragma unroll
  for (int row = 0; row < kDirectRows; ++row, output += args.output.row_stride) {
    if (y + row < args.output.height) *output = from_sum<T>(sums[row] + bias);
  }
}

}  // namespace

#define HIGHWAY_DEFINE(name, T)                                                  \
  extern "C" __global__ void __launch_bounds__(kDirectThreads)                   \
      highway_conv_##name##_direct(const HIGHWAY_IN_PLACE DirectParams params) { \
    convolve_rows<T>(params);                                                    \
  }
HIGHWAY_FOR_EACH_DTYPE(HIGHWAY_DEFINE)

void convolve_directly(const Args& args, cudaStream_t stream) {
#define HIGHWAY_LIST(name, T) highway_conv_##name##_direct,
  const KernelFunction<DirectParams> kernels[]{HIGHWAY_FOR_EACH_DTYPE(HIGHWAY_LIST)};
  const Images& output = args.output;
  const int bands = ceil_div(output.height, kDirectRows);
  const int places = output.batch * bands * output.width;
  const bool channels_last = output.channel_stride == 1 && output.channels > 1;
  const int fast = channels_last ? output.channels : places;
  const int slow = channels_last ? places : output.channels;
  // A line is a power of two wide, and no wider than a warp if that would leave many lanes idle.
  int lanes = kDirectThreads;
  while (lanes > 1 && (lanes / 2 >= fast || (lanes > kWarpSize && fast < 8 * lanes))) lanes /= 2;
  const int lines = kDirectThreads / lanes;
  const int across = ceil_div(fast, lanes);
  launch_plainly(kernels[static_cast<int>(args.dtype)], int64_t{across} * ceil_div(slow, lines),
                 dim3(lanes, lines), stream,
                 {args, channels_last, Divisor(across), Divisor(output.width), Divisor(bands),
                  Divisor(output.channels / args.groups)});
}

}  // namespace highway_ext::conv::cuda
