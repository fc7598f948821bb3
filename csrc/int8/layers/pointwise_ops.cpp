// The operators that compute each pixel from one pixel of each input.
#include "int8/layers/calls.h"
#include "int8/layers/ops.h"

namespace highway_ext::int8::layers {
namespace {

using Owned = c10::SmallVector<at::Tensor, 4>;

// Returns the contiguous, aligned floats of a tensor that has one for each channel, or null.
const std::byte* floats_of(const LayerChecks& check, const char* name, const OptionalTensor& tensor,
                           at::ScalarType dtype, int64_t channels, Owned& owned) {
  if (!tensor) return nullptr;
  check.exactly(name, *tensor, dtype, channels);
  const bool suits = tensor->is_contiguous() && is_aligned(*tensor);
  return bytes_of(
      owned.emplace_back(suits ? *tensor : tensor->clone(at::MemoryFormat::Contiguous)));
}

struct Input {
  at::Tensor tensor;  // evenly spaced
  Quantization quantization;
};

// Gathers the checked operands of a Join, and runs it.
class Joining {
 public:
  Joining(const LayerChecks& check, const Quantization& output, int64_t activation, double slope)
      : check_(check), q_(output) {
    q_.activation = static_cast<Activation>(
        check.within("activation", activation, 0, std::size(kActivationNames)));
    TORCH_CHECK_VALUE(std::isfinite(static_cast<float>(slope)), check.caller(),
                      ": negative_slope is ", slope, ", but a finite float32 is expected");
    args_.slope = static_cast<float>(slope);
    args_.groups = 1;
  }

  void add_input(const char* name, const at::Tensor& x, double scale, int64_t zero_point) {
    const Quantization q = with_input(check_, q_, name, x, scale, zero_point);
    if (inputs_.empty()) sizes_ = {x.size(0), 0, x.size(2), x.size(3)};
    TORCH_CHECK_VALUE(x.size(0) == sizes_[0] && x.size(2) == sizes_[2] && x.size(3) == sizes_[3],
                      check_.caller(), ": ", name, " has shape ", x.sizes(),
                      ", but only its channels may differ from ", inputs_.front().tensor.sizes());
    sizes_[1] += x.size(1);
    inputs_.push_back({evenly_spaced(x), q});
  }

  // The inputs come before any of the rest.
  void add_residual(const at::Tensor& residual, double scale, int64_t zero_point) {
    q_.residual_type = check_.byte_images("residual", residual);
    check_shape(check_.caller(), "residual", residual, sizes_);
    q_.residual_scale.value = check_.scale("residual_scale", scale);
    q_.residual_zero_point.value =
        check_.zero_point("residual_zero_point", zero_point, q_.residual_type);
    residual_ = evenly_spaced(residual);
  }

  void add_gate(const at::Tensor& gate) {
    check_.images("gate", gate);
    args_.gate.type = check_.float_type("gate's dtype", gate.scalar_type());
    check_shape(check_.caller(), "gate", gate,
                {gate.size(0) == 1 ? 1 : sizes_[0], sizes_[1], 1, 1});
    gate_ = gate.expand({sizes_[0], sizes_[1], 1, 1});
  }

  void add_norm(const BatchNormTensors& norm) {
    TORCH_CHECK_VALUE(norm.mean && norm.variance, check_.caller(),
                      ": running_mean or running_var is None, but a batch norm needs both");
    const at::ScalarType dtype = norm.mean->scalar_type();
    const auto floats = [&](const char* name, const OptionalTensor& tensor) {
      return floats_of(check_, name, tensor, dtype, sizes_[1], owned_);
    };
    args_.norm = {floats("running_mean", norm.mean),
                  floats("running_var", norm.variance),
                  floats("weight", norm.weight),
                  floats("bias", norm.bias),
                  check_.float_type("running_mean's dtype", dtype),
                  static_cast<float>(norm.epsilon)};
  }

  void add_shuffle(int64_t groups) {
    args_.groups = check_.within("groups", groups, 1, kMaxElements);
    TORCH_CHECK_VALUE(sizes_[1] % groups == 0, check_.caller(), ": groups is ", groups,
                      ", but a divisor of the ", sizes_[1], " channels is expected");
  }

  at::Tensor run(at::ScalarType dtype) {
    at::Tensor output = new_images(check_, inputs_.front().tensor, sizes_, dtype);
    args_.constants = constants_of(q_);
    args_.unit = unit_of(q_);
    args_.gain = gain_of(q_, 0);
    int channels = 0;
    for (auto next = inputs_.begin(); next != inputs_.end();) {
      c10::SmallVector<at::Tensor, 4> tensors{output};
      for (args_.count = 0; next != inputs_.end() && args_.count < kMaxPieces; ++next) {
        const Quantization& q = next->quantization;
        if (next->tensor.size(1) == 0) continue;
        args_.pieces[args_.count++] = {
            {{}, q.input_type}, channels, q.input_zero_point.value, multiplier_of(q, 0)};
        channels += static_cast<int>(next->tensor.size(1));
        tensors.push_back(next->tensor);
      }
      if (residual_.defined()) tensors.push_back(residual_);
      if (args_.count > 0)
        run_in_parts(tensors, [&](const Part& part) { return args_for(part, tensors); });
    }
    return output;
  }

 private:
  const JoinArgs& args_for(const Part& part, at::TensorList tensors) {
    args_.output = part.packed(tensors[0], q_.output_type);
    for (int i = 0; i < args_.count; ++i) {
      args_.pieces[i].images = part.packed(tensors[i + 1], args_.pieces[i].images.type);
    }
    if (residual_.defined()) args_.residual = part.packed(residual_, q_.residual_type);
    if (gate_.defined()) args_.gate = part.strided(gate_, args_.gate.type);
    return args_;
  }

  const LayerChecks& check_;
  Quantization q_;
  JoinArgs args_{};
  std::array<int64_t, 4> sizes_{};
  c10::SmallVector<Input, 4> inputs_;
  Owned owned_;
  at::Tensor residual_, gate_;
};

at::Tensor quantized(const at::Tensor& x, double scale, const OptionalTensor& scales,
                     int64_t zero_point, at::ScalarType dtype, at::Tensor* found) {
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
  if (found != nullptr) {
    *found = new_tensor({x.size(0)}, x.options().dtype(at::kBool));
    run_in_parts(*found, [&](const Part& part) {
      return ClearArgs{bytes_of(*found) + part.first, static_cast<uint32_t>(part.count)};
    });
  }
  run_in_parts({output, x}, [&](const Part& part) {
    return QuantizeArgs{part.strided(x, from), part.packed(output, to), step, origin,
                        found != nullptr ? bytes_of(*found) + part.first : nullptr};
  });
  return output;
}

}  // namespace

at::Tensor quantize(const at::Tensor& x, double scale, const OptionalTensor& scales,
                    int64_t zero_point, at::ScalarType dtype) {
  return quantized(x, scale, scales, zero_point, dtype, nullptr);
}

std::tuple<at::Tensor, at::Tensor> quantize_finding_nan(const at::Tensor& x, double scale,
                                                        const OptionalTensor& scales,
                                                        int64_t zero_point, at::ScalarType dtype) {
  at::Tensor found;
  at::Tensor output = quantized(x, scale, scales, zero_point, dtype, &found);
  return {output, found};
}

void restore_nan(const at::Tensor& x, const at::Tensor& found) {
  const LayerChecks check("restore_nan", "x", x);
  const Element type = check.float_type("x's dtype", x.scalar_type());
  TORCH_CHECK_VALUE(
      x.dim() > 0 && (x.is_contiguous() || x.is_contiguous(at::MemoryFormat::ChannelsLast)),
      "restore_nan: x has strides ", x.strides(),
      ", but a contiguous or channels-last tensor with rows is expected");
  check.exactly("found", found, at::kBool, x.size(0));
  if (x.numel() == 0) return;
  const c10::DeviceGuard device_guard(x.device());
  const at::Tensor flags = found.contiguous();
  const int64_t row = x.numel() / x.size(0);
  constexpr int64_t kMostRows = 1 << 23;
  for (int64_t first = 0; first < x.size(0); first += kMostRows) {
    const auto rows = static_cast<uint32_t>(std::min(kMostRows, x.size(0) - first));
    std::byte* data = static_cast<std::byte*>(x.data_ptr()) + first * row * size_of(type);
    Recorder::run(x.device(),
                  Layer(RestoreNanArgs{data, type, bytes_of(flags) + first, rows, row}));
  }
}

at::Tensor layer_norm(const at::Tensor& x, const OptionalTensor& weight, const OptionalTensor& bias,
                      double epsilon, double output_scale, int64_t output_zero_point,
                      at::ScalarType dtype) {
  const LayerChecks check("layer_norm", "x", x);
  check.images("x", x);
  const Element type = check.float_type("x's dtype", x.scalar_type());
  check.byte_type("dtype", dtype);
  TORCH_CHECK_VALUE(x.size(1) % kNormRun == 0, "layer_norm: x has ", x.size(1),
                    " channels, but a multiple of ", kNormRun, " is expected");
  const Quantization q = checked_output(check, dtype, output_scale, output_zero_point);
  Owned owned;
  LayerNormArgs args{{},
                     {},
                     floats_of(check, "weight", weight, x.scalar_type(), x.size(1), owned),
                     floats_of(check, "bias", bias, x.scalar_type(), x.size(1), owned),
                     static_cast<float>(epsilon),
                     gain_of(q, 0),
                     constants_of(q)};
  at::Tensor input = evenly_spaced(x);
  if (!is_aligned(input) || pitch_of(input) % kNormRun != 0)
    input = x.clone(at::MemoryFormat::ChannelsLast);
  at::Tensor output = new_images(check, x, x.sizes(), dtype);
  run_in_parts({output, input}, [&](const Part& part) {
    args.input = part.packed(input, type);
    args.output = part.packed(output, q.output_type);
    return args;
  });
  return output;
}

at::Tensor dequantize(const at::Tensor& x, double scale, int64_t zero_point, at::ScalarType dtype,
                      bool channels_last) {
  const LayerChecks check("dequantize", "x", x);
  check.byte_images("x", x);
  check.float_type("dtype", dtype);
  const Quantization q =
      with_input(check, checked_output(check, dtype, 1, 0), "x", x, scale, zero_point);
  if (channels_last) {
    Joining joining(check, q, 0, 0);
    joining.add_input("x", x, scale, zero_point);
    return joining.run(dtype);
  }
  const at::Tensor input = evenly_spaced(x);
  at::Tensor output = new_tensor(x.sizes(), x.options().dtype(dtype));
  run_in_parts({output, input}, [&](const Part& part) {
    return DequantizeArgs{part.packed(input, q.input_type), part.strided(output, q.output_type),
                          rescaling_of(q)};
  });
  return output;
}

at::Tensor requantize(const at::Tensor& x, double scale, int64_t zero_point,
                      const OptionalTensor& residual, double residual_scale,
                      int64_t residual_zero_point, int64_t activation, double output_scale,
                      int64_t output_zero_point, at::ScalarType dtype, const OptionalTensor& gate,
                      double negative_slope) {
  const LayerChecks check("requantize", "x", x);
  Joining joining(check, checked_output(check, dtype, output_scale, output_zero_point), activation,
                  negative_slope);
  joining.add_input("x", x, scale, zero_point);
  if (residual) joining.add_residual(*residual, residual_scale, residual_zero_point);
  if (gate) joining.add_gate(*gate);
  return joining.run(dtype);
}

at::Tensor concatenate(at::TensorList tensors, at::ArrayRef<double> scales,
                       at::IntArrayRef zero_points, double output_scale, int64_t output_zero_point,
                       at::ScalarType dtype, int64_t groups, const BatchNormTensors& norm,
                       int64_t activation, double negative_slope) {
  TORCH_CHECK_VALUE(
      !tensors.empty() && scales.size() == tensors.size() && zero_points.size() == tensors.size(),
      "cat: there are ", tensors.size(), " tensors, ", scales.size(), " scales and ",
      zero_points.size(), " zero points, but as many of each, and at least one, are expected");
  const LayerChecks check("cat", "tensors[0]", tensors.front());
  Joining joining(check, checked_output(check, dtype, output_scale, output_zero_point), activation,
                  negative_slope);
  for (size_t i = 0; i < tensors.size(); ++i) {
    const std::string name = "tensors[" + std::to_string(i) + "]";
    joining.add_input(name.c_str(), tensors[i], scales[i], zero_points[i]);
  }
  if (norm.mean || norm.variance || norm.weight || norm.bias) joining.add_norm(norm);
  joining.add_shuffle(groups);
  return joining.run(dtype);
}

}  // namespace highway_ext::int8::layers
