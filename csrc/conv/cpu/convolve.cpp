#include "conv/cpu/convolve.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <cmath>

namespace highway_ext::conv::cpu {
namespace {

template <typename T, typename Sum>
Sum chain(const Args& args, int image, int channel, int y, int x) {
  const Images &input = args.input, &weight = args.weight;
  const int first = channel / (weight.batch / args.groups) * weight.channels;
  Sum sum = 0;
  for (int step = 0; step < args.steps(); ++step) {
    const int c = step / (weight.height * weight.width);
    const int r = step / weight.width % weight.height, s = step % weight.width;
    const int row = y * args.stride.y + r * args.dilation.y - args.padding.y;
    const int column = x * args.stride.x + s * args.dilation.x - args.padding.x;
    const bool inside = row >= 0 && row < input.height && column >= 0 && column < input.width;
    const Sum value =
        inside ? Sum(reinterpret_cast<T*>(input.data)[input.index(image, first + c, row, column)])
               : Sum(0);
    sum = std::fma(value, Sum(reinterpret_cast<T*>(weight.data)[weight.index(channel, c, r, s)]),
                   sum);
  }
  return args.bias ? sum + Sum(reinterpret_cast<const T*>(args.bias)[channel]) : sum;
}

template <typename T, typename Sum>
void run(const Args& args) {
  const Images& output = args.output;
  for (int image = 0; image < output.batch; ++image) {
    for (int channel = 0; channel < output.channels; ++channel) {
      for (int y = 0; y < output.height; ++y) {
        for (int x = 0; x < output.width; ++x) {
          reinterpret_cast<T*>(output.data)[output.index(image, channel, y, x)] =
              T(chain<T, Sum>(args, image, channel, y, x));
        }
      }
    }
  }
}

}  // namespace

void convolve(const Args& args) {
  switch (args.dtype) {
    case Dtype::kFloat16:
      return run<c10::Half, float>(args);
    case Dtype::kBFloat16:
      return run<c10::BFloat16, float>(args);
    case Dtype::kFloat32:
      return run<float, float>(args);
    case Dtype::kFloat64:
      return run<double, double>(args);
  }
}

}  // namespace highway_ext::conv::cpu
