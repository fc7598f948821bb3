// Copies 8-bit images between channels-last and any other layout. A thread transposes 16 channels
// of one pixel, or of four if they are one word of each plane. Lanes run along the pixels in pairs,
// so that both tensors are touched in whole sectors.
#include "common/cuda/launch.cuh"
#include "common/cuda/ptx.cuh"
#include "common/divisor.h"
#include "int8/cuda/launchers.h"

namespace highway_ext::int8::cuda {
namespace {

constexpr int kThreads = 128;

struct Params {
  TypedImages planar, packed;
  Divisor pairs, width, height;  // The width is in a thread's pixels.
};

// Transposes 4 x 4 bytes.
__device__ void transpose(uint32_t& a, uint32_t& b, uint32_t& c, uint32_t& d) {
  const uint32_t low_ab = __byte_perm(a, b, 0x5140), high_ab = __byte_perm(a, b, 0x7362);
  const uint32_t low_cd = __byte_perm(c, d, 0x5140), high_cd = __byte_perm(c, d, 0x7362);
  a = __byte_perm(low_ab, low_cd, 0x5410), b = __byte_perm(low_ab, low_cd, 0x7632);
  c = __byte_perm(high_ab, high_cd, 0x5410), d = __byte_perm(high_ab, high_cd, 0x7632);
}

template <int kPixels, bool kPacks>
__global__ void __launch_bounds__(kThreads)
    transpose_kernel(const HIGHWAY_GRID_CONSTANT Params params) {
  using Plane = std::conditional_t<kPixels == 1, uint8_t, uint32_t>;
  const TypedImages &planar = params.planar, &packed = params.packed;
  const auto [group, pair] = params.pairs.divide(blockIdx.x);
  const int channel = (2 * pair + threadIdx.x % 2) * kVectorBytes;
  const auto [row, x] = params.width.divide(group * (kThreads / 2) + threadIdx.x / 2);
  const auto [image, y] = params.height.divide(row);
  ptx::griddepcontrol_launch_and_wait();
  if (image >= planar.batch || channel >= planar.channels) return;

  std::byte* plane = planar.data + planar.index(image, channel, y, x * kPixels);
  std::byte* const first = packed.data + packed.index(image, channel, y, x * kPixels);
  const auto vector_at = [&](int pixel) -> Vector<uint32_t, 4>& {
    return *reinterpret_cast<Vector<uint32_t, 4>*>(first + pixel * packed.column_stride);
  };
  // Before and after this, word i holds the pixels of channel i. In between, word 4 * j + p holds
  // channels 4 * j to 4 * j + 3 of pixel p.
  uint32_t words[kVectorBytes]{};
  const auto transpose_all = [&] {
#pragma unroll
    for (int i = 0; i < kVectorBytes; i += 4) {
      transpose(words[i], words[i + 1], words[i + 2], words[i + 3]);
    }
  };
  if constexpr (kPacks) {
#pragma unroll
    for (int i = 0; i < kVectorBytes; ++i, plane += planar.channel_stride) {
      if (channel + i < planar.channels) words[i] = *reinterpret_cast<const Plane*>(plane);
    }
    transpose_all();
#pragma unroll
    for (int p = 0; p < kPixels; ++p) {
      vector_at(p) = {words[p], words[4 + p], words[8 + p], words[12 + p]};
    }
  } else {
#pragma unroll
    for (int p = 0; p < kPixels; ++p) {
      const Vector<uint32_t, 4> vector = vector_at(p);
#pragma unroll
      for (int j = 0; j < 4; ++j) words[4 * j + p] = vector[j];
    }
    transpose_all();
#pragma unroll
    for (int i = 0; i < kVectorBytes; ++i, plane += planar.channel_stride) {
      if (channel + i < planar.channels) *reinterpret_cast<Plane*>(plane) = words[i];
    }
  }
}

struct FoldParams {
  ConvolveArgs args;
  TypedImages folded;
  Divisor words, width, height, channels;
};

// A thread gathers one word of a folded pixel.
__global__ void __launch_bounds__(kThreads)
    fold_kernel(const HIGHWAY_GRID_CONSTANT FoldParams params) {
  const TypedImages &input = params.args.input, &folded = params.folded;
  const auto [pixel, word] = params.words.divide(blockIdx.x * kThreads + threadIdx.x);
  const auto [row, column] = params.width.divide(pixel);
  const auto [image, y] = params.height.divide(row);
  ptx::griddepcontrol_launch_and_wait();
  if (image >= folded.batch) return;
  const uint32_t padding = reinterpret_cast<const Header*>(params.args.prepared)->padding & 255;
  uint32_t bytes = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto [tap, channel] = params.channels.divide(4 * word + i);
    const int x = column * params.args.filter.stride.x - params.args.padding.x + tap;
    const bool inside = x >= 0 && x < input.width;
    bytes |=
        (inside ? static_cast<uint32_t>(input.data[input.index(image, channel, y, x)]) : padding)
        << 8 * i;
  }
  *reinterpret_cast<uint32_t*>(folded.data + folded.index(image, 4 * word, y, column)) = bytes;
}

bool has_words_of_pixels(const TypedImages& planar) {
  const int64_t rows = planar.height > 1 ? planar.row_stride : 0;
  const auto address = static_cast<int64_t>(reinterpret_cast<uintptr_t>(planar.data) % 4);
  return planar.column_stride == 1 &&
         (planar.width | rows | planar.channel_stride | planar.batch_stride | address) % 4 == 0;
}

template <bool kPacks>
void launch(TypedImages planar, TypedImages packed, cudaStream_t stream) {
  if (planar.row_stride == planar.width * planar.column_stride) {
    packed.width = planar.width *= planar.height;
    packed.height = planar.height = 1;
  }
  const bool in_words = has_words_of_pixels(planar);
  const int width = in_words ? planar.width / 4 : planar.width;
  const int pairs = ceil_div(planar.channels, 2 * kVectorBytes);
  const int groups = ceil_div(planar.batch * planar.height * width, kThreads / 2);
  Launch(groups * pairs, kThreads, stream)
      .with_dependent_launch()
      .run(in_words ? transpose_kernel<4, kPacks> : transpose_kernel<1, kPacks>,
           Params{planar, packed, Divisor(pairs), Divisor(width), Divisor(planar.height)});
}

}  // namespace

void to_channels_last(const TypedImages& from, const TypedImages& to, const Context& context) {
  launch<true>(from, to, context.stream);
}

void fold_columns(const ConvolveArgs& args, const TypedImages& to, const Context& context) {
  const int words = ceil_div(to.channels, 4);
  Launch(ceil_div(to.batch * to.height * to.width * words, kThreads), kThreads, context.stream)
      .with_dependent_launch()
      .run(fold_kernel, FoldParams{args, to, Divisor(words), Divisor(to.width), Divisor(to.height),
                                   Divisor(args.input.channels)});
}

void from_channels_last(const TypedImages& from, const TypedImages& to, const Context& context) {
  launch<false>(to, from, context.stream);
}

}  // namespace highway_ext::int8::cuda
