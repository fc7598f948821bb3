// Convolution as an implicit GEMM on the floating-point cores.
//
// A block of four warps owns a tile of pixels by channels, and each thread holds a small part of it
// in registers. Each of a thread's sums is one whole chain, taken in order, so the tile's size
// changes no result. The block works through the steps one stage at a time. It gathers the next
// stage's inputs and weights into one half of shared memory while it multiplies from the other. One
// barrier for each stage says both that the next half is loaded and that this half is free.
#include "common/cuda/ptx.cuh"
#include "conv/cuda/chain.cuh"

namespace highway_ext::conv::cuda {

constexpr int kWarps = 4;
constexpr int kTiledThreads = kWarps * kWarpSize;

struct TiledParams {
  ConvolveArgs args;
  PackedFilter packed;
  Divisor tiles, group_tiles, width, height, plane;
  int group_outputs;
  int64_t pixel_stride;  // in the output
  bool stores_pixel_quads, stores_channel_quads;
};

namespace {

// A warp's lanes are arranged as 8 along the pixels by 4 along the channels. Each lane takes its
// pixels and its channels in quads, which are four adjacent values.
constexpr int kQuad = 4;
constexpr int kPixelLanes = 8, kChannelLanes = 4;

template <typename Element, Kernel kKernel>
struct Config {
  using T = Element;
  using Sum = AccType<T>;
  using Quad = Vector<Sum, kQuad>;
  static constexpr int kPixels = tile_of(kKernel).pixels, kChannels = tile_of(kKernel).channels;
  static constexpr int kPixelQuads = kKernel == Kernel::k64x64 ? 1 : 2, kChannelQuads = 2;
  static constexpr int kWarpPixels = kPixelQuads * kPixelLanes * kQuad;
  static constexpr int kWarpChannels = kChannelQuads * kChannelLanes * kQuad;
  // These two steer ptxas's choice of registers, and so how many FMAs stall on a bank conflict. The
  // values are the fastest that were found under CUDA 13.0.
  static constexpr int kBlocksPerMultiprocessor =
      kKernel == Kernel::k64x128 || sizeof(Sum) == 8 ? 3 : 4;
  static constexpr int kBackwardChannels = kKernel == Kernel::k64x64 ? 0 : 1;
  // Elements that need no widening go straight to shared memory.
  static constexpr bool kCopiesAsync = HIGHWAY_HAS_AMPERE && std::is_same_v<T, float>;
};

template <typename C>
struct alignas(16) Stage {
  typename C::Sum inputs[kStageSteps][C::kPixels];
  typename C::Sum weights[kStageSteps][C::kChannels];
};

struct Place {
  int first_pixel, group, first_channel;
};

// One thread's share of the loads. A warp gathers a few steps of all the tile's pixels.
template <typename C>
class Loader {
 public:
  __device__ Loader(const TiledParams& params, Place place)
      : table_(reinterpret_cast<const Steps*>(params.packed.table + first_step())),
        steps_(*table_),
        weight_stride_(params.packed.channels) {
    const ConvolveArgs& args = params.args;
    const Images& input = args.input;
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      const auto [row, x] = params.width.divide(place.first_pixel + pixel(i));
      const auto [image, y] = params.height.divide(row);
      const int top = y * args.stride.y - args.padding.y, left = x * args.stride.x - args.padding.x;
      const int64_t first = input.index(image, place.group * args.weight.channels, top, left);
      windows_[i] = ptx::keep_in_register(input.data + first * int{sizeof(T)});
      lacks_[i] = image >= input.batch
                      ? ~0u
                      : kNever | outside(top, args.dilation.y, args.weight.height, input.height) |
                            outside(left, args.dilation.x, args.weight.width, input.width)
                                << args.weight.height;
    }
    weights_ =
        static_cast<const Sum*>(params.packed.weights) +
        (int64_t{place.group} * params.packed.steps + threadIdx.x / kRowVectors) * weight_stride_ +
        place.first_channel + threadIdx.x % kRowVectors * kPerVector;
  }

  // Starts the next stage's loads, and the table's for the stage after it.
  __device__ void start_loads(Stage<C>& stage) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i, weights_ += kRowsAtOnce * weight_stride_) {
      const auto* source = reinterpret_cast<const uint4*>(weights_);
      if constexpr (HIGHWAY_HAS_AMPERE) {
        ptx::cp_async(weight_vector(stage, i), source);
      } else {
        held_weights_[i] = *source;
      }
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < kPixels; ++i) {
        const std::byte* source = ptx::mad_wide(windows_[i], steps_[step].offset, 1);
        const bool exists = (steps_[step].needs & lacks_[i]) == 0;
        if constexpr (C::kCopiesAsync) {
          ptx::cp_async_zfill(&input(stage, step, i), reinterpret_cast<const float*>(source),
                              exists);
        } else {
          held_inputs_[step][i] = exists ? ptx::ld_global<T>(source) : 0;
        }
      }
    }
    steps_ = *(table_ += kWarps);
  }

  // Completes the loads that start_loads began.
  __device__ void finish_loads(Stage<C>& stage) const {
    if constexpr (!C::kCopiesAsync) {
#pragma unroll
      for (int i = 0; i < kSteps * kPixels; ++i) {
        input(stage, i / kPixels, i % kPixels) = widen<T>(held_inputs_[i / kPixels][i % kPixels]);
      }
    }
    if constexpr (HIGHWAY_HAS_AMPERE) {
      ptx::cp_async_wait_all();
    } else {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) *weight_vector(stage, i) = held_weights_[i];
    }
  }

 private:
  using T = typename C::T;
  using Sum = typename C::Sum;
  static constexpr int kPixels = C::kPixels / kWarpSize, kSteps = kStageSteps / kWarps;
  static constexpr int kPerVector = sizeof(uint4) / sizeof(Sum),
                       kRowVectors = C::kChannels / kPerVector;
  static constexpr int kRowsAtOnce = kTiledThreads / kRowVectors,
                       kVectors = kStageSteps / kRowsAtOnce;

  using Steps = Vector<Step, kSteps>;

  __device__ static int first_step() { return threadIdx.x / kWarpSize * kSteps; }
  __device__ static int pixel(int i) { return threadIdx.x % kWarpSize + i * kWarpSize; }
  __device__ Sum& input(Stage<C>& stage, int step, int i) const {
    return (&stage.inputs[0][0])[first_input_ + step * C::kPixels + i * kWarpSize];
  }
  __device__ static uint4* weight_vector(Stage<C>& stage, int i) {
    return reinterpret_cast<uint4*>(stage.weights) + threadIdx.x + i * kTiledThreads;
  }

  // Returns a mask with a bit for each of the `taps` taps from `first` that is outside [0, size).
  __device__ static uint32_t outside(int first, int dilation, int taps, unsigned size) {
    uint32_t bits = 0;
#pragma unroll 1
    for (int tap = 0; tap < taps; ++tap, first += dilation) bits |= (first < size ? 0u : 1u) << tap;
    return bits;
  }

  uint32_t first_input_ = ptx::keep_in_register(first_step() * C::kPixels + pixel(0));
  const Steps* table_;
  Steps steps_;
  const Sum* weights_;
  int64_t weight_stride_;
  const std::byte* windows_[kPixels];
  uint32_t lacks_[kPixels];  // the needs that a pixel does not meet
  Word<T> held_inputs_[kSteps][kPixels];
  uint4 held_weights_[kVectors];
};

// A thread's chains.
template <typename C>
class Chains {
 public:
  // Shared memory serves a 16-byte load twice as fast if lanes that are one or two apart ask for
  // the same address. So a lane's lowest bit picks its channels, and the next bits its pixels.
  __device__ Chains() {
    const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
    constexpr int kWarpsDown = C::kPixels / C::kWarpPixels;
    pixel_ = warp % kWarpsDown * C::kWarpPixels + lane / 2 % kPixelLanes * kQuad;
    channel_ = warp / kWarpsDown * C::kWarpChannels + (lane % 2 + lane / 16 * 2) * kQuad;
  }

  __device__ void take_step(const Stage<C>& stage, int step) {
    Quad inputs[C::kPixelQuads], weights[C::kChannelQuads];
#pragma unroll
    for (int i = 0; i < C::kPixelQuads; ++i) {
      inputs[i] = reinterpret_cast<const Quad&>(stage.inputs[step][pixel(i * kQuad)]);
    }
#pragma unroll
    for (int i = 0; i < C::kChannelQuads; ++i) {
      weights[i] = reinterpret_cast<const Quad&>(stage.weights[step][channel(i * kQuad)]);
    }
    // The pixels are visited back and forth, so that each FMA shares an operand with the one before
    // it. That saves a register read.
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
#pragma unroll
      for (int visited = 0; visited < kPixels; ++visited) {
        const int p = c % 2 == C::kBackwardChannels ? kPixels - 1 - visited : visited;
        sums_[c][p] = fma(inputs[p / kQuad][p % kQuad], weights[c / kQuad][c % kQuad], sums_[c][p]);
      }
    }
  }

  __device__ void store(const TiledParams& params, Place place) {
    const Images& output = params.args.output;
    const int first = place.group * params.group_outputs + place.first_channel;
    const int channels = params.group_outputs - place.first_channel;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      const Sum bias = bias_of<T>(params.args, first + min(channel(c), channels - 1));
#pragma unroll
      for (Sum& sum : sums_[c]) sum += bias;
    }
    // Calls `write(c, element)` for every `stride`-th channel of the thread's p-th pixel.
    const auto visit = [&](int p, auto stride, auto write) {
      const auto [image, within] = params.plane.divide(place.first_pixel + pixel(p));
      if (image >= output.batch) return;
      T* target = elements<T>(output) + image * output.batch_stride + within * params.pixel_stride;
#pragma unroll
      for (int c = 0; c < kChannels; c += stride) {
        if (channel(c) < channels) write(c, target[(first + channel(c)) * output.channel_stride]);
      }
    };
    const auto write_quad = [&](T& target, auto sum) {
      Vector<T, kQuad> quad;
#pragma unroll
      for (int i = 0; i < kQuad; ++i) quad[i] = from_acc<T>(sum(i));
      reinterpret_cast<Vector<T, kQuad>&>(target) = quad;
    };
    constexpr std::integral_constant<int, 1> kEach;
    constexpr std::integral_constant<int, kQuad> kQuads;
    if (params.stores_pixel_quads) {
#pragma unroll
      for (int p = 0; p < kPixels; p += kQuad) {
        visit(p, kEach, [&](int c, T& target) {
          write_quad(target, [&](int i) { return sums_[c][p + i]; });
        });
      }
    } else if (params.stores_channel_quads) {
#pragma unroll
      for (int p = 0; p < kPixels; ++p) {
        visit(p, kQuads, [&](int c, T& target) {
          write_quad(target, [&](int i) { return sums_[c + i][p]; });
        });
      }
    } else {
#pragma unroll
      for (int p = 0; p < kPixels; ++p) {
        visit(p, kEach, [&](int c, T& target) { target = from_acc<T>(sums_[c][p]); });
      }
    }
  }

 private:
  using T = typename C::T;
  using Sum = typename C::Sum;
  using Quad = typename C::Quad;
  static constexpr int kPixels = C::kPixelQuads * kQuad, kChannels = C::kChannelQuads * kQuad;

  // These return positions in the block's tile.
  __device__ int pixel(int p) const { return pixel_ + p / kQuad * kQuad * kPixelLanes + p % kQuad; }
  __device__ int channel(int c) const {
    return channel_ + c / kQuad * kQuad * kChannelLanes + c % kQuad;
  }

  int pixel_, channel_;
  Sum sums_[kChannels][kPixels]{};
};

template <typename C>
__device__ void convolve_tile(const TiledParams& params) {
  __shared__ Stage<C> stages[2];
  const auto [down, across] = params.tiles.divide(blockIdx.x);
  const auto [group, within] = params.group_tiles.divide(across);
  const Place place{down * C::kPixels, group, within * C::kChannels};
  Loader<C> loader(params, place);
  Chains<C> chains;

  int left = params.args.steps(), half = 0;
  loader.start_loads(stages[0]);
#pragma unroll 1
  for (; left >= kStageSteps; left -= kStageSteps, half ^= 1) {
    loader.finish_loads(stages[half]);
    __syncthreads();
    if (left > kStageSteps) loader.start_loads(stages[half ^ 1]);
#pragma unroll
    for (int step = 0; step < kStageSteps; ++step) chains.take_step(stages[half], step);
  }
  if (left > 0) {
    loader.finish_loads(stages[half]);
    __syncthreads();
#pragma unroll 1
    for (int step = 0; step < left; ++step) chains.take_step(stages[half], step);
  }
  chains.store(params, place);
}

}  // namespace

// clang-format off
#define HIGHWAY_FOR_EACH_KERNEL(macro)                                                        \
  macro(f16, __half, 64x64) macro(f16, __half, 128x64) macro(f16, __half, 64x128)             \
  macro(bf16, __nv_bfloat16, 64x64) macro(bf16, __nv_bfloat16, 128x64)                        \
  macro(bf16, __nv_bfloat16, 64x128)                                                          \
  macro(f32, float, 64x64) macro(f32, float, 128x64) macro(f32, float, 64x128)                \
  macro(f64, double, 64x64)
// clang-format on

#define HIGHWAY_DEFINE(name, T, tile)                                                \
  extern "C" __global__ void __launch_bounds__(                                      \
      kTiledThreads, Config<T, Kernel::k##tile>::kBlocksPerMultiprocessor)           \
      highway_conv_##name##_##tile(const HIGHWAY_GRID_CONSTANT TiledParams params) { \
    convolve_tile<Config<T, Kernel::k##tile>>(params);                               \
  }
HIGHWAY_FOR_EACH_KERNEL(HIGHWAY_DEFINE)

void convolve_tiled(const ConvolveArgs& args, const PackedFilter& packed, Kernel kernel,
                    cudaStream_t stream) {
  KernelFunction<TiledParams> function = nullptr;
  dispatch_dtype(args.dtype, [&](auto element) {
#define HIGHWAY_PICK(name, T, tile)                                      \
  if (std::is_same_v<decltype(element), T> && kernel == Kernel::k##tile) \
    function = highway_conv_##name##_##tile;
    HIGHWAY_FOR_EACH_KERNEL(HIGHWAY_PICK)
  });

  const Images& output = args.output;
  const Tile tile = tile_of(kernel);
  const int plane = output.height * output.width, pixels = output.batch * plane;
  const int group_outputs = output.channels / args.groups;
  const int group_tiles = packed.channels / tile.channels, tiles = args.groups * group_tiles;
  const int64_t pixel_stride = output.width > 1 ? output.column_stride : output.row_stride;
  TiledParams params{args, packed};
  params.tiles = Divisor(tiles);
  params.group_tiles = Divisor(group_tiles);
  params.width = Divisor(output.width);
  params.height = Divisor(output.height);
  params.plane = Divisor(plane);
  params.group_outputs = group_outputs;
  params.pixel_stride = pixel_stride;
  params.stores_pixel_quads = pixel_stride == 1 && plane % kQuad == 0;
  params.stores_channel_quads = output.channel_stride == 1 && group_outputs % kQuad == 0;
  launch_plainly(function, int64_t{ceil_div(pixels, tile.pixels)} * tiles, kTiledThreads, stream,
                 params);
}

}  // namespace highway_ext::conv::cuda
