// Copies 8-bit images of any layout to channels-last. A thread gathers 16 channels of a pixel.
// Lanes run along the pixels in pairs, so that a planar input is read, and the copy is written, in
// whole sectors.
#include "common/cuda/launch.cuh"
#include "common/cuda/ptx.cuh"
#include "common/divisor.h"
#include "int8/cuda/launchers.h"

namespace highway_ext::int8::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kPixels = kThreads / 2;

struct Params {
  TypedImages from, to;
  Divisor pairs, width, height;
};

__global__ void __launch_bounds__(kThreads)
    to_channels_last_kernel(const HIGHWAY_GRID_CONSTANT Params params) {
  const TypedImages &from = params.from, &to = params.to;
  const auto [group, pair] = params.pairs.divide(blockIdx.x);
  const int channel = (2 * pair + threadIdx.x % 2) * kVectorBytes;
  const auto [row, x] = params.width.divide(group * kPixels + threadIdx.x / 2);
  const auto [image, y] = params.height.divide(row);
  ptx::griddepcontrol_launch_and_wait();
  if (image >= from.batch || channel >= to.channels) return;

  const auto* source =
      reinterpret_cast<const uint8_t*>(from.data) + from.index(image, channel, y, x);
  Vector<uint32_t, 4> vector{};
#pragma unroll
  for (int i = 0; i < kVectorBytes; ++i, source += from.channel_stride) {
    vector[i / 4] |= (channel + i < from.channels ? uint32_t{*source} : 0) << i % 4 * 8;
  }
  *reinterpret_cast<Vector<uint32_t, 4>*>(to.data + to.index(image, channel, y, x)) = vector;
}

}  // namespace

void to_channels_last(const TypedImages& from, const TypedImages& to, const Context& context) {
  const int pairs = ceil_div(to.channels, 2 * kVectorBytes);
  const int groups = ceil_div(to.batch * to.height * to.width, kPixels);
  Launch(groups * pairs, kThreads, context.stream)
      .with_dependent_launch()
      .run(to_channels_last_kernel,
           Params{from, to, Divisor(pairs), Divisor(to.width), Divisor(to.height)});
}

}  // namespace highway_ext::int8::cuda
