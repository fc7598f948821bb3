#include "include/highway_ext/int8.h"

#include "int8/ops.h"
#include "libtorch/arguments.h"

namespace highway_ext {
namespace {

using libtorch::Arguments;
using Sides = std::vector<int64_t>;

int8::Value value_of(const Arguments& check, const char* name, const NumberOrTensor& given) {
  if (const auto* number = std::get_if<double>(&given.value)) return {std::nullopt, *number};
  return {check.optional_tensor(name, std::get<at::Tensor>(given.value)), std::nullopt};
}

// Returns the top, left, bottom and right padding, or nothing for "same".
std::optional<Sides> sides_of(const Arguments& check, const Int8Padding& padding) {
  if (const auto* name = std::get_if<std::string>(&padding.value)) {
    if (checked_choice(check.caller, "padding", *name, {"same", "valid"}) == "same")
      return std::nullopt;
    return Sides(4, 0);
  }
  const auto& given = std::get<Sides>(padding.value);
  TORCH_CHECK_VALUE(given.size() == 1 || given.size() == 2 || given.size() == 4, check.caller,
                    ": padding is ", at::IntArrayRef(given),
                    ", but a number, {height, width} or {top, left, bottom, right} is expected");
  return given.size() == 4 ? given
                           : Sides{given.front(), given.back(), given.front(), given.back()};
}

at::ScalarType default_dtype(const at::Tensor& input, const int8::Requantization& given) {
  if (!given.output_scale.given()) return at::kFloat;
  const std::optional<at::Tensor>& zero = given.output_zero_point.tensor;
  const bool eight_bits = zero && (zero->dtype() == at::kChar || zero->dtype() == at::kByte);
  return eight_bits ? zero->scalar_type() : input.scalar_type();
}

// Reads the options that both functions have.
template <typename Options>
at::Tensor convolve(const Arguments& check, const at::Tensor& input, const at::Tensor& weight,
                    const Options& options, const at::Tensor& residual = {},
                    int8::Requantization given = {}) {
  given.input_zero_point = value_of(check, "input_zero_point", options.input_zero_point());
  given.weight_zero_point = value_of(check, "weight_zero_point", options.weight_zero_point());
  const std::optional<Sides> sides = sides_of(check, options.padding());
  return int8::conv2d(check.caller, check.tensor("input", input), check.tensor("weight", weight),
                      check.optional_tensor("bias", options.bias()),
                      check.optional_tensor("residual", residual),
                      {options.stride(), options.dilation(), options.groups()},
                      sides ? int8::Padding(*sides) : int8::Padding(), given);
}

}  // namespace

at::Tensor int8_conv2d(const at::Tensor& input, const at::Tensor& weight,
                       const Int8Conv2dOptions& options) {
  return convolve({"int8_conv2d"}, input, weight, options);
}

at::Tensor quantized_conv2d(const at::Tensor& input, const at::Tensor& weight,
                            const QuantizedConv2dOptions& options) {
  const Arguments check{"quantized_conv2d"};
  int8::Requantization given;
  given.input_scale = value_of(check, "input_scale", options.input_scale());
  given.weight_scale = value_of(check, "weight_scale", options.weight_scale());
  given.output_scale = value_of(check, "output_scale", options.output_scale());
  given.residual_scale = value_of(check, "residual_scale", options.residual_scale());
  given.output_zero_point = value_of(check, "output_zero_point", options.output_zero_point());
  given.residual_zero_point = value_of(check, "residual_zero_point", options.residual_zero_point());
  given.out_dtype = options.out_dtype().value_or(default_dtype(input, given));
  given.negative_slope = value_of(check, "negative_slope", options.negative_slope());
  std::optional<std::string> activation = options.activation();
  if (activation) {
    for (char& letter : *activation) {
      letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    }
    given.activation = *activation;
  }
  return convolve(check, input, weight, options, options.residual(), given);
}

}  // namespace highway_ext
