// The operators that pool or move pixels.
#include "int8/layers/calls.h"
#include "int8/layers/ops.h"

namespace highway_ext::int8::layers {
namespace {

// Counts the outputs along one side as PyTorch does: no window starts in the far padding.
int64_t pooled_size(const LayerChecks& check, const at::Tensor& x, const Window& window,
                    int Pair::*axis, bool ceil_mode) {
  const int64_t inputs = x.size(axis == &Pair::y ? 2 : 3);
  const int64_t stride = window.stride.*axis, padding = window.padding.*axis;
  const int64_t span = int64_t{window.size.*axis - 1} * (window.dilation.*axis) + 1;
  const int64_t slack = inputs + 2 * padding - span + (ceil_mode ? stride - 1 : 0);
  TORCH_CHECK_VALUE(slack >= 0, check.caller(), ": the window spans ", span,
                    " pixels, but x has shape ", x.sizes(), " and the padding is ", padding);
  check.within("a side of x", inputs, 1, kMaxPixels);
  const int64_t outputs = slack / stride + 1;
  return (outputs - 1) * stride < inputs + padding ? outputs : outputs - 1;
}

at::Tensor new_pooled(const LayerChecks& check, const at::Tensor& x, const Window& window,
                      bool ceil_mode, at::ScalarType dtype) {
  check.has_pixels(x);
  const int64_t height = pooled_size(check, x, window, &Pair::y, ceil_mode);
  const int64_t width = pooled_size(check, x, window, &Pair::x, ceil_mode);
  return new_images(check, x, {x.size(0), x.size(1), height, width}, dtype);
}

void average_into(const at::Tensor& output, const at::Tensor& x, const Quantization& q,
                  AveragePoolArgs args) {
  const at::Tensor input = evenly_spaced(x);
  args.rescaling = rescaling_of(q);
  run_in_parts({output, input}, [&](const Part& part) {
    args.input = part.packed(input, q.input_type);
    args.output = part.packed(output, q.output_type);
    return args;
  });
}

// Returns how far one output lies from the next, in the input's pixels, for the rows and the
// columns.
std::array<float, 2> steps_of(const LayerChecks& check, const at::Tensor& x, at::IntArrayRef size,
                              std::optional<at::ArrayRef<double>> scale_factor) {
  check.has_pixels(x);
  check.pair("size", size, 1);
  const auto step = [&](int axis) {
    const int64_t inputs = check.within("a side of x", x.size(2 + axis), 1, kMaxPixels);
    if (!scale_factor) return static_cast<float>(inputs) / static_cast<float>(size[axis]);
    const auto implied = [&] { return static_cast<double>(inputs) * (*scale_factor)[axis]; };
    TORCH_CHECK_VALUE(
        scale_factor->size() == 2 && std::floor(implied()) == static_cast<double>(size[axis]),
        check.caller(), ": scale_factor is ", *scale_factor,
        ", but two factors that take x of shape ", x.sizes(), " to size ", size, " are expected");
    return inputs == size[axis] ? 1.0f : static_cast<float>(1 / (*scale_factor)[axis]);
  };
  return {step(0), step(1)};
}

template <typename Args>
at::Tensor resized(const LayerChecks& check, const at::Tensor& x, at::IntArrayRef size,
                   std::array<float, 2> steps, float offset) {
  const Element type = check.byte_images("x", x);
  at::Tensor output =
      new_images(check, x, {x.size(0), x.size(1), size[0], size[1]}, x.scalar_type());
  const at::Tensor input = evenly_spaced(x);
  run_in_parts({output, input}, [&](const Part& part) {
    return Args{part.packed(input, type), part.packed(output, type), steps[0], steps[1], offset};
  });
  return output;
}

}  // namespace

at::Tensor max_pool(const at::Tensor& x, at::IntArrayRef kernel_size, at::IntArrayRef stride,
                    at::IntArrayRef padding, at::IntArrayRef dilation, bool ceil_mode) {
  const LayerChecks check("max_pool2d", "x", x);
  const Element type = check.byte_images("x", x);
  const Window window = check.window(kernel_size, stride, padding, dilation);
  at::Tensor output = new_pooled(check, x, window, ceil_mode, x.scalar_type());
  const at::Tensor input = evenly_spaced(x);
  run_in_parts({output, input}, [&](const Part& part) {
    return MaxPoolArgs{part.packed(input, type), part.packed(output, type), window};
  });
  return output;
}

at::Tensor average_pool(const at::Tensor& x, double scale, int64_t zero_point,
                        at::IntArrayRef kernel_size, at::IntArrayRef stride,
                        at::IntArrayRef padding, bool ceil_mode, bool count_include_pad,
                        std::optional<int64_t> divisor_override, double output_scale,
                        int64_t output_zero_point, at::ScalarType dtype) {
  const LayerChecks check("avg_pool2d", "x", x);
  const Quantization q =
      with_input(check, checked_output(check, dtype, output_scale, output_zero_point), "x", x,
                 scale, zero_point);
  AveragePoolArgs args{};
  args.window = check.window(kernel_size, stride, padding, {1, 1});
  check.averaged(kernel_size[0] * kernel_size[1]);
  args.counts_padding = count_include_pad;
  if (divisor_override) {
    args.divisor = check.within("divisor_override", *divisor_override, 1, INT32_MAX);
  }
  at::Tensor output = new_pooled(check, x, args.window, ceil_mode, dtype);
  average_into(output, x, q, args);
  return output;
}

at::Tensor adaptive_average_pool(const at::Tensor& x, double scale, int64_t zero_point,
                                 at::IntArrayRef size, double output_scale,
                                 int64_t output_zero_point, at::ScalarType dtype) {
  const LayerChecks check("adaptive_avg_pool2d", "x", x);
  const Quantization q =
      with_input(check, checked_output(check, dtype, output_scale, output_zero_point), "x", x,
                 scale, zero_point);
  check.has_pixels(x);
  const Pair outputs = check.pair("size", size, 1);
  const auto longest_window = [&](int64_t inputs, int count) {
    check.within("a side of x times that of the result", inputs * count, 1, INT32_MAX);
    return std::min(inputs, ceil_div(inputs, count) + 1);
  };
  check.averaged(longest_window(x.size(2), outputs.y) * longest_window(x.size(3), outputs.x));
  AveragePoolArgs args{};
  args.adaptive = true;
  at::Tensor output = new_images(check, x, {x.size(0), x.size(1), size[0], size[1]}, dtype);
  average_into(output, x, q, args);
  return output;
}

at::Tensor upsample(const at::Tensor& x, at::IntArrayRef size,
                    std::optional<at::ArrayRef<double>> scale_factor, bool exact) {
  const LayerChecks check("upsample_nearest2d", "x", x);
  check.byte_images("x", x);
  return resized<UpsampleArgs>(check, x, size, steps_of(check, x, size, scale_factor),
                               exact ? 0.5f : 0.0f);
}

at::Tensor upsample_bilinear(const at::Tensor& x, at::IntArrayRef size,
                             std::optional<at::ArrayRef<double>> scale_factor, bool align_corners) {
  const LayerChecks check("upsample_bilinear2d", "x", x);
  check.byte_images("x", x);
  std::array<float, 2> steps = steps_of(check, x, size, scale_factor);
  for (int axis = 0; axis < 2 && align_corners; ++axis) {
    const auto gaps = static_cast<float>(size[axis] - 1);
    steps[axis] = gaps > 0 ? static_cast<float>(x.size(2 + axis) - 1) / gaps : 0;
  }
  return resized<BilinearArgs>(check, x, size, steps, align_corners ? 0.0f : 0.5f);
}

at::Tensor rearrange(const at::Tensor& x, at::IntArrayRef phases, at::IntArrayRef sides,
                     int64_t fill) {
  const LayerChecks check("rearrange", "x", x);
  const Element type = check.byte_images("x", x);
  const Pair block = check.pair("phases", phases, 1);
  TORCH_CHECK_VALUE(x.size(1) % (phases[0] * phases[1]) == 0, "rearrange: phases is ", phases,
                    ", but a product that divides the ", x.size(1), " channels is expected");
  TORCH_CHECK_VALUE(sides.size() == 4 && all_within(sides, -kMaxExtent, kMaxExtent),
                    "rearrange: sides is ", sides, ", but four values within ", kMaxExtent,
                    " of 0 are expected");
  const auto side = [&](int axis) -> int64_t {
    const int64_t whole =
        check.within("a side of x", x.size(2 + axis), 0, kMaxPixels) * phases[axis];
    return check.within("a side of the result", whole + sides[axis] + sides[axis + 2], 0,
                        kMaxPixels);
  };
  const int value = check.zero_point("fill", fill, type);
  at::Tensor output =
      new_images(check, x, {x.size(0), x.size(1) / (phases[0] * phases[1]), side(0), side(1)},
                 x.scalar_type());
  const at::Tensor input = evenly_spaced(x);
  run_in_parts({output, input}, [&](const Part& part) {
    return RearrangeArgs{part.packed(input, type), part.packed(output, type), block, pair_of(sides),
                         value};
  });
  return output;
}

}  // namespace highway_ext::int8::layers
