#include "int8/cpu/unfused.h"

#include <ATen/Parallel.h>
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include "int8/arithmetic.h"
#include "int8/cpu/kernels.h"

namespace highway_ext::int8::cpu {
namespace {

struct Channel {
  int32_t bias;
  float multiplier;
};

template <typename T>
T& element(const Images& images, int64_t index) {
  return reinterpret_cast<T*>(images.data)[index];
}

int byte_at(const Images& images, int64_t index) {
  return images.type == Element::kInt8 ? element<int8_t>(images, index)
                                       : element<uint8_t>(images, index);
}

float float_at(const Images& images, int64_t index) {
  if (images.type == Element::kFloat16) return element<c10::Half>(images, index);
  if (images.type == Element::kBFloat16) return element<c10::BFloat16>(images, index);
  return element<float>(images, index);
}

}  // namespace

int64_t prepared_bytes(const Filter& f) {
  return int64_t{sizeof(Constants)} +
         f.outputs * (int64_t{sizeof(Channel)} + int64_t{2} * f.inputs * f.taps());
}

void prepare(const PrepareArgs& args) {
  const Filter& f = args.filter;
  const Quantization& q = args.quantization;
  *reinterpret_cast<Constants*>(args.prepared) = constants_of(q);
  auto* channels = reinterpret_cast<Channel*>(args.prepared + sizeof(Constants));
  auto* weights = reinterpret_cast<int16_t*>(channels + f.outputs);
  for (int o = 0; o < f.outputs; ++o) {
    channels[o] = {args.bias.at(o), multiplier_of(q, o)};
    for (int tap = 0; tap < f.taps(); ++tap) {
      for (int i = 0; i < f.inputs; ++i) {
        const int64_t index = args.weight.index(o, i, tap / f.size.x, tap % f.size.x);
        *weights++ = static_cast<int16_t>(byte_at(args.weight, index) - q.weight_zero_point.at(o));
      }
    }
  }
}

void convolve(const ConvolveArgs& args) {
  const Filter& f = args.filter;
  const Images &in = args.input, &out = args.output, &added = args.residual;
  const Constants constants = *reinterpret_cast<const Constants*>(args.prepared);
  const auto* channels = reinterpret_cast<const Channel*>(args.prepared + sizeof(Constants));
  const auto* weights = reinterpret_cast<const int16_t*>(channels + f.outputs);
  const int depth = f.inputs * f.taps(), outputs = f.outputs / f.groups;
  at::parallel_for(0, int64_t{out.batch} * out.height * out.width, 1, [&](int begin, int end) {
    std::vector<int16_t> patch(depth);
    for (int pixel = begin; pixel < end; ++pixel) {
      const int n = pixel / out.width / out.height, y = pixel / out.width % out.height;
      const int x = pixel % out.width;
      for (int o = 0; o < f.outputs; ++o) {
        for (int tap = 0; tap < f.taps() && o % outputs == 0; ++tap) {
          const int row = y * f.stride.y + tap / f.size.x * f.dilation.y - args.padding.y;
          const int column = x * f.stride.x + tap % f.size.x * f.dilation.x - args.padding.x;
          const bool inside = row >= 0 && row < in.height && column >= 0 && column < in.width;
          for (int i = 0; i < f.inputs; ++i) {
            const int64_t index = in.index(n, o / outputs * f.inputs + i, row, column);
            patch[tap * f.inputs + i] =
                static_cast<int16_t>(inside ? byte_at(in, index) - constants.input_zero_point : 0);
          }
        }
        auto total = static_cast<uint32_t>(channels[o].bias);
        for (int k = 0; k < depth; ++k) total += patch[k] * weights[int64_t{o} * depth + k];
        const auto sum = static_cast<int32_t>(total);
        const int64_t index = out.index(n, o, y, x);
        const float multiplier = channels[o].multiplier;
        float value = scale_sum(sum, args.gain ? product(*args.gain, multiplier) : multiplier);
        if (args.shift) value += args.shift[o];
        if (added.data) {
          const int64_t at = added.index(n, o, y, x);
          const float centered =
              is_byte(added.type)
                  ? static_cast<float>(byte_at(added, at) - constants.residual_zero_point)
                  : float_at(added, at);
          value = add_residual(value, centered, constants);
        }
        if (out.type == Element::kInt32) element<int32_t>(out, index) = sum;
        if (is_byte(out.type)) element<uint8_t>(out, index) = to_byte(value, constants);
        value = activate(value, constants);
        if (out.type == Element::kFloat16) element<c10::Half>(out, index) = value;
        if (out.type == Element::kBFloat16) element<c10::BFloat16>(out, index) = value;
        if (out.type == Element::kFloat32) element<float>(out, index) = value;
      }
    }
  });
}

}  // namespace highway_ext::int8::cpu
