#include "int8/layers/ops.h"

#include <ATen/DeviceGuard.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <vector>

#include "common/dispatch.h"
#include "int8/layers/checks.h"

namespace highway_ext::int8::layers {
namespace {

constexpr auto kChannelsLast = at::MemoryFormat::ChannelsLast;

at::Tensor new_images(const LayerChecks& check, const at::Tensor& like, at::IntArrayRef sizes,
                      at::ScalarType dtype, at::MemoryFormat format = kChannelsLast) {
  check.shape("the result", sizes);
  return at::empty(sizes, like.options().dtype(dtype), format);
}

// Some of a batch's images: all of them, unless they have too many elements for a kernel.
class Part {
 public:
  Part(int64_t first, int64_t count) : first_(first), count_(static_cast<int>(count)) {}

  TypedImages strided(const at::Tensor& tensor, Element type) const {
    TypedImages images = typed_images_of(tensor, type);
    images.data += first_ * images.batch_stride * size_of(type);
    images.batch = count_;
    return images;
  }

  // The tensor must be channels-last. This gives its dimensions of size one their usual strides.
  TypedImages packed(const at::Tensor& tensor, Element type) const {
    TypedImages images = strided(tensor, type);
    images.column_stride = images.channels;
    images.row_stride = images.column_stride * images.width;
    return images;
  }

 private:
  int64_t first_;
  int count_;
};

// Runs the layer that `describe` gives for each Part.
template <typename Describe>
void run(const at::Tensor& input, const at::Tensor& output, Describe describe) {
  if (input.numel() == 0 || output.numel() == 0) return;
  const c10::DeviceGuard device_guard(input.device());
  const int64_t batch = input.size(0);
  const int64_t most = kMaxElements / (std::max(input.numel(), output.numel()) / batch);
  for (int64_t first = 0; first < batch; first += most) {
    run_kernel<Layer>(input.device(), describe(Part(first, std::min(most, batch - first))));
  }
}

Quantization checked_quantization(const LayerChecks& check, Element input_type, double scale,
                                  int64_t zero_point, Element output_type, double output_scale,
                                  int64_t output_zero_point) {
  Quantization q{};
  q.input_type = input_type;
  q.input_scale.value = check.scale("scale", scale);
  q.input_zero_point.value = check.zero_point("zero_point", zero_point, input_type);
  q.weight_scale.value = q.residual_scale.value = 1;
  q.output_type = output_type;
  q.output_scale.value = check.scale("output_scale", output_scale);
  q.output_zero_point.value = check.zero_point("output_zero_point", output_zero_point, output_type);
  return q;
}

Rescaling rescaling_of(const Quantization& q) { return {multiplier_of(q, 0), constants_of(q)}; }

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
  const at::Tensor input = x.contiguous(kChannelsLast);
  args.rescaling = rescaling_of(q);
  run(input, output, [&](const Part& part) {
    args.input = part.packed(input, q.input_type);
    args.output = part.packed(output, q.output_type);
    return args;
  });
}

}  // namespace

at::Tensor quantize(const at::Tensor& x, double scale, const std::optional<at::Tensor>& scales,
                    int64_t zero_point, at::ScalarType dtype) {
  const LayerChecks check("quantize", "x", x);
  check.images("x", x);
  const Element from = check.float_type("x's dtype", x.scalar_type());
  const Element to = check.byte_type("dtype", dtype);
  const int origin = check.zero_point("zero_point", zero_point, to);
  Parameter<float> step{check.scale("scale", scale), nullptr, 0};
  if (scales) {
    check.same_device("scale", *scales);
    TORCH_CHECK_VALUE(scales->numel() == 1 && scales->scalar_type() == at::kFloat,
                      "quantize: scale is ", name_of(scales->scalar_type()), scales->sizes(),
                      ", but one float32 is expected");
    step.values = scales->const_data_ptr<float>();
    if (x.is_cpu()) check.scale("scale", step.at());
  }
  at::Tensor output = new_images(check, x, x.sizes(), dtype);
  run(x, output, [&](const Part& part) {
    return QuantizeArgs{part.strided(x, from), part.packed(output, to), step, origin};
  });
  return output;
}

at::Tensor dequantize(const at::Tensor& x, double scale, int64_t zero_point, at::ScalarType dtype,
                      bool channels_last) {
  const LayerChecks check("dequantize", "x", x);
  const Element from = check.byte_images("x", x);
  const Element to = check.float_type("dtype", dtype);
  const Rescaling rescaling =
      rescaling_of(checked_quantization(check, from, scale, zero_point, to, 1, 0));
  const at::Tensor input = x.contiguous(kChannelsLast);
  at::Tensor output = new_images(check, x, x.sizes(), dtype,
                                 channels_last ? kChannelsLast : at::MemoryFormat::Contiguous);
  run(input, output, [&](const Part& part) -> Layer {
    if (output.is_contiguous(kChannelsLast)) {
      return RequantizeArgs{part.packed(input, from), {}, part.packed(output, to), rescaling};
    }
    return DequantizeArgs{part.packed(input, from), part.strided(output, to), rescaling};
  });
  return output;
}

at::Tensor requantize(const at::Tensor& x, double scale, int64_t zero_point,
                      const std::optional<at::Tensor>& residual, double residual_scale,
                      int64_t residual_zero_point, int64_t activation, double output_scale,
                      int64_t output_zero_point, at::ScalarType dtype) {
  const LayerChecks check("requantize", "x", x);
  Quantization q = checked_quantization(check, check.byte_images("x", x), scale, zero_point,
                                        check.byte_or_float_type("dtype", dtype), output_scale,
                                        output_zero_point);
  q.activation = static_cast<Activation>(
      check.within("activation", activation, 0, static_cast<int>(Activation::kRelu6)));
  at::Tensor addend;
  if (residual) {
    q.residual_type = check.byte_images("residual", *residual);
    TORCH_CHECK_VALUE(residual->sizes() == x.sizes(), "requantize: residual has shape ",
                      residual->sizes(), ", but ", x.sizes(), " is expected");
    q.residual_scale.value = check.scale("residual_scale", residual_scale);
    q.residual_zero_point.value =
        check.zero_point("residual_zero_point", residual_zero_point, q.residual_type);
    addend = residual->contiguous(kChannelsLast);
  }
  const at::Tensor input = x.contiguous(kChannelsLast);
  at::Tensor output = new_images(check, x, x.sizes(), dtype);
  run(input, output, [&](const Part& part) {
    return RequantizeArgs{part.packed(input, q.input_type),
                          residual ? part.packed(addend, q.residual_type) : TypedImages{},
                          part.packed(output, q.output_type), rescaling_of(q)};
  });
  return output;
}

at::Tensor concatenate(at::TensorList tensors, at::ArrayRef<double> scales,
                       at::IntArrayRef zero_points, double output_scale, int64_t output_zero_point,
                       at::ScalarType dtype) {
  TORCH_CHECK_VALUE(
      !tensors.empty() && scales.size() == tensors.size() && zero_points.size() == tensors.size(),
      "cat: there are ", tensors.size(), " tensors, ", scales.size(), " scales and ",
      zero_points.size(), " zero points, but as many of each, and at least one, are expected");
  const at::Tensor& first = tensors.front();
  const LayerChecks check("cat", "tensors[0]", first);
  const Element to = check.byte_or_float_type("dtype", dtype);
  std::vector<Quantization> quantizations;
  int64_t channels = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const at::Tensor& tensor = tensors[i];
    const std::string name = c10::str("tensors[", i, "]");
    quantizations.push_back(checked_quantization(check, check.byte_images(name.c_str(), tensor),
                                                 scales[i], zero_points[i], to, output_scale,
                                                 output_zero_point));
    TORCH_CHECK_VALUE(
        tensor.size(0) == first.size(0) && tensor.sizes().slice(2) == first.sizes().slice(2),
        "cat: ", name, " has shape ", tensor.sizes(), ", but only its channels may differ from ",
        first.sizes());
    channels += tensor.size(1);
  }

  at::Tensor output =
      new_images(check, first, {first.size(0), channels, first.size(2), first.size(3)}, dtype);
  int64_t filled = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const at::Tensor input = tensors[i].contiguous(kChannelsLast);
    const Quantization& q = quantizations[i];
    run(input, output, [&](const Part& part) {
      TypedImages slice = part.packed(output, to);
      slice.data += filled * size_of(to);
      slice.channels = static_cast<int>(input.size(1));
      return RequantizeArgs{part.packed(input, q.input_type), {}, slice, rescaling_of(q)};
    });
    filled += input.size(1);
  }
  return output;
}

at::Tensor max_pool(const at::Tensor& x, at::IntArrayRef kernel_size, at::IntArrayRef stride,
                    at::IntArrayRef padding, at::IntArrayRef dilation, bool ceil_mode) {
  const LayerChecks check("max_pool2d", "x", x);
  const Element type = check.byte_images("x", x);
  const Window window = check.window(kernel_size, stride, padding, dilation);
  at::Tensor output = new_pooled(check, x, window, ceil_mode, x.scalar_type());
  const at::Tensor input = x.contiguous(kChannelsLast);
  run(input, output, [&](const Part& part) {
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
  const Quantization q = checked_quantization(check, check.byte_images("x", x), scale, zero_point,
                                              check.byte_or_float_type("dtype", dtype),
                                              output_scale, output_zero_point);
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
  const Quantization q = checked_quantization(check, check.byte_images("x", x), scale, zero_point,
                                              check.byte_or_float_type("dtype", dtype),
                                              output_scale, output_zero_point);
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
  const Element type = check.byte_images("x", x);
  check.has_pixels(x);
  check.pair("size", size, 1);
  const auto step = [&](int axis) {
    const int64_t inputs = check.within("a side of x", x.size(2 + axis), 1, kMaxPixels);
    if (!scale_factor) return static_cast<float>(inputs) / static_cast<float>(size[axis]);
    const auto implied = [&] { return static_cast<double>(inputs) * (*scale_factor)[axis]; };
    TORCH_CHECK_VALUE(
        scale_factor->size() == 2 && std::floor(implied()) == static_cast<double>(size[axis]),
        "upsample_nearest2d: scale_factor is ", *scale_factor,
        ", but two factors that take x of shape ", x.sizes(), " to size ", size, " are expected");
    return inputs == size[axis] ? 1.0f : static_cast<float>(1 / (*scale_factor)[axis]);
  };
  const float row_step = step(0), column_step = step(1);
  at::Tensor output =
      new_images(check, x, {x.size(0), x.size(1), size[0], size[1]}, x.scalar_type());
  const at::Tensor input = x.contiguous(kChannelsLast);
  run(input, output, [&](const Part& part) {
    return UpsampleArgs{part.packed(input, type), part.packed(output, type), row_step, column_step,
                        exact ? 0.5f : 0.0f};
  });
  return output;
}

}  // namespace highway_ext::int8::layers
