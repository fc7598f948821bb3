#include "int8/parameters.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <cmath>

#include "common/checks.h"

namespace highway_ext::int8 {
namespace {

// A parameter's name, with its channel if it has several.
struct Place {
  const char* name;
  std::optional<int> channel;
};

std::ostream& operator<<(std::ostream& stream, const Place& place) {
  stream << place.name;
  return place.channel ? stream << '[' << *place.channel << ']' : stream;
}

Activation activation_of(const char* caller, std::optional<std::string_view> name) {
  if (!name) return Activation::kNone;
  const auto* found = std::find(std::begin(kActivationNames), std::end(kActivationNames), *name);
  TORCH_CHECK_VALUE(found != std::end(kActivationNames), caller, ": activation is '", *name,
                    "', but None or one of '", c10::Join("', '", c10::ArrayRef(kActivationNames)),
                    "' is expected");
  return static_cast<Activation>(found - kActivationNames + 1);
}

}  // namespace

template <typename T, typename CheckOne>
Parameter<T> Parameters::read(const char* name, const Value& value, int channels, T absent,
                              const CheckOne& check_one) {
  const auto by_value = [&](double number) -> Parameter<T> {
    check_one(Place{name, std::nullopt}, number);
    return {static_cast<T>(number), nullptr, 0};
  };
  if (!value.tensor) return value.number ? by_value(*value.number) : Parameter<T>{absent, {}, 0};

  constexpr at::ScalarType kDtype = c10::CppTypeToScalarType<T>::value;
  at::Tensor tensor = *value.tensor;
  const bool integral = at::isIntegralType(tensor.scalar_type(), /*includeBool=*/false);
  TORCH_CHECK_TYPE(integral || (kDtype == at::kFloat && tensor.is_floating_point()),
                   check_.caller(), ": ", name, "'s dtype is ", name_of(tensor.scalar_type()),
                   ", but ", kDtype == at::kFloat ? "a real" : "an integer", " one is expected");
  const bool shared = tensor.numel() == 1;
  TORCH_CHECK_VALUE(shared || (tensor.numel() == channels && tensor.size(0) == channels),
                    check_.caller(), ": ", name, " has shape ", tensor.sizes(), ", but one value",
                    channels > 1 ? c10::str(", or one for each of ", channels, " channels,") : "",
                    " is expected");
  tensor = materialized(tensor);  // The dispatcher does not look into a list of optional tensors.
  if (!tensor.is_cpu()) {
    check_.same_device(name, tensor);
    // A zero point keeps its dtype, which its ZeroPoints describe.
    const at::Tensor& kept = owned_.emplace_back(kDtype == at::kFloat ? tensor.to(kDtype) : tensor);
    return {absent, static_cast<const T*>(kept.const_data_ptr()), shared ? 0 : kept.stride(0)};
  }
  if (shared) return by_value(tensor.item<double>());

  const at::Tensor wide = tensor.to(at::kDouble).contiguous();
  const double* numbers = wide.const_data_ptr<double>();
  for (int channel = 0; channel < channels; ++channel) {
    check_one(Place{name, channel}, numbers[channel]);
  }
  // ONNX models give a symmetric weight a zero for each channel, and it should count as symmetric.
  if (std::equal(numbers + 1, numbers + channels, numbers)) return by_value(numbers[0]);
  // Only a copy from pinned memory never makes the host wait.
  const at::Tensor staged =
      at::empty({channels}, at::dtype(kDtype).pinned_memory(check_.device().is_cuda()));
  std::transform(numbers, numbers + channels, staged.data_ptr<T>(),
                 [](double number) { return static_cast<T>(number); });
  const at::Tensor& kept =
      owned_.emplace_back(staged.to(check_.device(), kDtype, /*non_blocking=*/true));
  return {absent, kept.const_data_ptr<T>(), 1};
}

Parameter<float> Parameters::scale(const char* name, const Value& value, int channels, Need need,
                                   const char* when) {
  TORCH_CHECK_VALUE(value.given() || need != Need::kRequired, check_.caller(), ": ", name,
                    " is None, but a scale is expected ", when);
  TORCH_CHECK_VALUE(!value.given() || need != Need::kRefused, check_.caller(), ": ", name,
                    " is given, but None is expected ", when);
  return read(name, value, channels, 1.0F, [&](const Place& place, double number) {
    const auto rounded = static_cast<float>(number);
    TORCH_CHECK_VALUE(rounded > 0 && std::isfinite(rounded), check_.caller(), ": ", place, " is ",
                      number, ", but a value that is positive and finite in float32 is expected");
  });
}

Parameter<float> Parameters::slope(const Value& value, int channels, Activation activation) {
  TORCH_CHECK_VALUE(value.given() || activation != Activation::kPrelu, check_.caller(),
                    ": negative_slope is None, but 'prelu' expects one");
  TORCH_CHECK_VALUE(!value.given() || has_slope(activation), check_.caller(),
                    ": negative_slope is given, but None is expected unless the activation is "
                    "'leaky_relu' or 'prelu'");
  return read("negative_slope", value, channels, 0.01F, [&](const Place& place, double number) {
    TORCH_CHECK_VALUE(std::isfinite(static_cast<float>(number)), check_.caller(), ": ", place,
                      " is ", number, ", but a value that is finite in float32 is expected");
  });
}

Parameters::ZeroPoint Parameters::zero_point(const char* name, const Value& value, int channels,
                                             Element type, const char* owner) {
  const int low = lowest(type), high = highest(type);
  const bool on_host = !value.tensor || value.tensor->is_cpu();
  int distance = !on_host ? high - low : value.given() ? 0 : std::max(-low, high);
  const auto check_one = [&](const Place& place, double number) {
    TORCH_CHECK_VALUE(is_byte(type) || number == 0, check_.caller(), ": ", place, " is ", number,
                      ", but 0 is expected unless there is an 8-bit ", owner);
    TORCH_CHECK_VALUE(number >= low && number <= high && number == std::trunc(number),
                      check_.caller(), ": ", place, " is ", number, ", but a whole number from ",
                      low, " to ", high, " is expected for ", low < 0 ? "an int8 " : "a uint8 ",
                      owner);
    distance =
        std::max({distance, static_cast<int>(number) - low, high - static_cast<int>(number)});
  };
  const auto [number, values, stride] = read<int32_t>(name, value, channels, 0, check_one);
  const at::ScalarType dtype = value.tensor && !on_host ? value.tensor->scalar_type() : at::kInt;
  const auto bytes = static_cast<uint8_t>(c10::elementSize(dtype));
  return {{number, values, stride, bytes, c10::isSignedType(dtype)}, distance};
}

Parameters::Parameters(const Checks& check, const Filter& filter, const at::Tensor& weight,
                       const OptionalTensor& bias, Element input_type,
                       std::optional<Element> residual_type, const Requantization& given)
    : check_(check) {
  Quantization& q = args_.quantization;
  q.input_type = input_type;
  q.weight_type = check.byte_type("weight's dtype", weight.scalar_type());
  q.output_type =
      given.out_dtype ? check.byte_or_float_type("out_dtype", *given.out_dtype) : Element::kInt32;
  q.residual_type = residual_type.value_or(Element::kFloat32);
  q.activation = activation_of(check.caller(), given.activation);
  TORCH_CHECK_VALUE(given.out_dtype || !(residual_type || given.activation), check.caller(),
                    ": out_dtype is None, but a residual or an activation needs one");
  check.same_device("weight", weight);
  args_.weight = typed_images_of(weight, q.weight_type);
  if (bias) {
    check.exactly("bias", *bias, at::kInt, filter.outputs);
    args_.bias = {0, bias->const_data_ptr<int32_t>(), bias->stride(0)};
  }

  const Need scaled = given.out_dtype ? Need::kRequired : Need::kRefused;
  const char* why = given.out_dtype ? "for this output" : "for an int32 output";
  q.input_scale = scale("input_scale", given.input_scale, 1, scaled, why);
  q.weight_scale = scale("weight_scale", given.weight_scale, filter.outputs, scaled, why);
  q.output_scale = is_byte(q.output_type) ? scale("output_scale", given.output_scale, 1,
                                                  Need::kRequired, "for an 8-bit output")
                                          : scale("output_scale", given.output_scale, 1,
                                                  Need::kRefused, "unless the output has 8 bits");
  const Need residual_need = !residual_type             ? Need::kRefused
                             : is_byte(q.residual_type) ? Need::kRequired
                                                        : Need::kOptional;
  q.residual_scale = scale("residual_scale", given.residual_scale, 1, residual_need,
                           residual_type ? "for an 8-bit residual" : "without a residual");

  q.residual_last = given.residual_last && residual_type && given.activation;
  q.negative_slope = slope(given.negative_slope, filter.outputs, q.activation);
  q.curve_gain = scale("curve_gain", given.curve_gain, filter.outputs,
                       q.curved() ? Need::kOptional : Need::kRefused, "for this activation");

  const ZeroPoint of_input =
      zero_point("input_zero_point", given.input_zero_point, 1, q.input_type, "input");
  const ZeroPoint of_weight = zero_point("weight_zero_point", given.weight_zero_point,
                                         filter.outputs, q.weight_type, "weight");
  q.input_zero_point = of_input.parameter;
  q.weight_zero_point = of_weight.parameter;
  q.output_zero_point =
      zero_point("output_zero_point", given.output_zero_point, 1, q.output_type, "output")
          .parameter;
  q.residual_zero_point =
      zero_point("residual_zero_point", given.residual_zero_point, 1, q.residual_type, "residual")
          .parameter;
  args_.safe_bias = check.depth(filter, of_input.distance, of_weight.distance);

  args_.filter = filter;
  args_.filter.may_reach_255 = of_weight.distance == 255;
  args_.filter.curved = q.curved();
  args_.filter.symmetric = q.weight_zero_point.values == nullptr &&
                           q.weight_zero_point.value == lowest(q.weight_type) + 128;
}

PrepareArgs Parameters::args(const at::Tensor& prepared) const {
  PrepareArgs args = args_;
  args.prepared = static_cast<std::byte*>(prepared.data_ptr());
  return args;
}

}  // namespace highway_ext::int8
