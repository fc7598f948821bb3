// The two copies that go before a tiled kernel: one of the filter, and one of a channels-last
// input. Each transposes a matrix through shared memory, one square at a time, so that both its
// loads and its stores are coalesced.
#include "conv/cuda/chain.cuh"

namespace highway_ext::conv::cuda {

constexpr int kSide = 32;
constexpr int kRowsAtOnce = 8;

struct PackParams {
  ConvolveArgs args;
  PackedFilter packed;
  Divisor step_squares, channel_squares, width, height;
};

struct PlanesParams {
  Images from, to;
  Divisor channel_squares, width, height;
};

namespace {

// Lanes run along `read`'s second argument, and then along `write`'s first.
template <typename T, typename Read, typename Write>
__device__ void transpose_square(Read read, Write write) {
  __shared__ T square[kSide][kSide + 1];
#pragma unroll
  for (int i = 0; i < kSide; i += kRowsAtOnce) {
    square[threadIdx.y + i][threadIdx.x] = read(threadIdx.y + i, threadIdx.x);
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kSide; i += kRowsAtOnce) {
    write(threadIdx.x, threadIdx.y + i, square[threadIdx.x][threadIdx.y + i]);
  }
}

template <typename T>
__device__ void pack(const PackParams& params) {
  const ConvolveArgs& args = params.args;
  const Images& weight = args.weight;
  const PackedFilter& packed = params.packed;
  const auto [rest, step_square] = params.step_squares.divide(blockIdx.x);
  const auto [group, channel_square] = params.channel_squares.divide(rest);
  const int first_step = step_square * kSide, first_channel = channel_square * kSide;
  const int outputs = weight.batch / args.groups;

  const int step = first_step + threadIdx.x;
  const auto [row, x] = params.width.divide(step);
  const auto [input, y] = params.height.divide(row);
  const bool is_real = input < weight.channels;
  if (rest == 0 && threadIdx.y == 0 && step < packed.steps) {
    const auto offset = static_cast<uint32_t>(
        args.input.index(0, input, y * args.dilation.y, x * args.dilation.x) * sizeof(T));
    packed.table[step] =
        is_real ? Step{offset, 1u << y | 1u << weight.height + x} : Step{0, kNever};
  }
  const T* source =
      elements<T>(weight) + weight.index(group * outputs + first_channel, input, y, x);
  auto* target = static_cast<AccType<T>*>(packed.weights) +
                 (int64_t{group} * packed.steps + first_step) * packed.channels + first_channel;
  const int steps_left = packed.steps - first_step;
  transpose_square<AccType<T>>(
      [&](int channel, int) {
        return is_real && first_channel + channel < outputs
                   ? to_acc(source[channel * weight.batch_stride])
                   : 0;
      },
      [&](int channel, int step, AccType<T> value) {
        if (step < steps_left) target[step * packed.channels + channel] = value;
      });
}

template <typename T>
__device__ void copy_planes(const PlanesParams& params) {
  const auto square = params.channel_squares.divide(blockIdx.x);
  const auto find = [&](const Images& images, int pixel, int channel) -> T* {
    const auto [row, x] = params.width.divide(square.quotient * kSide + pixel);
    const auto [image, y] = params.height.divide(row);
    channel += square.remainder * kSide;
    if (image >= images.batch || channel >= images.channels) return nullptr;
    return elements<T>(images) + images.index(image, channel, y, x);
  };
  transpose_square<T>(
      [&](int pixel, int channel) {
        const T* source = find(params.from, pixel, channel);
        return source ? *source : T{};
      },
      [&](int pixel, int channel, T value) {
        if (T* target = find(params.to, pixel, channel)) *target = value;
      });
}

}  // namespace

#define HIGHWAY_DEFINE(name, T)                                                                   \
  extern "C" __global__ void highway_pack_##name(const HIGHWAY_GRID_CONSTANT PackParams params) { \
    pack<T>(params);                                                                              \
  }                                                                                               \
  extern "C" __global__ void highway_planes_##name(                                               \
      const HIGHWAY_GRID_CONSTANT PlanesParams params) {                                          \
    copy_planes<T>(params);                                                                       \
  }
HIGHWAY_FOR_EACH_DTYPE(HIGHWAY_DEFINE)

void pack_filter(const ConvolveArgs& args, const PackedFilter& packed, cudaStream_t stream) {
#define HIGHWAY_LIST_PACK(name, T) highway_pack_##name,
  const KernelFunction<PackParams> kernels[]{HIGHWAY_FOR_EACH_DTYPE(HIGHWAY_LIST_PACK)};
  const int step_squares = ceil_div(packed.steps, kSide), channel_squares = packed.channels / kSide;
  launch_plainly(kernels[static_cast<int>(args.dtype)],
                 int64_t{args.groups} * channel_squares * step_squares, dim3(kSide, kRowsAtOnce),
                 stream,
                 {args, packed, Divisor(step_squares), Divisor(channel_squares),
                  Divisor(args.weight.width), Divisor(args.weight.height)});
}

void copy_to_planes(Dtype dtype, const Images& from, const Images& to, cudaStream_t stream) {
#define HIGHWAY_LIST_PLANES(name, T) highway_planes_##name,
  const KernelFunction<PlanesParams> kernels[]{HIGHWAY_FOR_EACH_DTYPE(HIGHWAY_LIST_PLANES)};
  const int channel_squares = ceil_div(from.channels, kSide);
  const int64_t pixel_squares = ceil_div(from.batch * from.height * from.width, kSide);
  launch_plainly(kernels[static_cast<int>(dtype)], pixel_squares * channel_squares,
                 dim3(kSide, kRowsAtOnce), stream,
                 {from, to, Divisor(channel_squares), Divisor(from.width), Divisor(from.height)});
}

}  // namespace highway_ext::conv::cuda
