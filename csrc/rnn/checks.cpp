#include "rnn/checks.h"

#include <cmath>
#include <iomanip>

#include "common/checks.h"
#include "rnn/args.h"

namespace highway_ext::rnn {
namespace {

void check_input(const at::Tensor& input) {
  TORCH_CHECK_VALUE(input.dim() == 3, kCaller, ": input has shape ", input.sizes(),
                    ", but [steps, batch, features] is expected");
  check_float(kCaller, "input", input);
  check_dense(kCaller, "input", input);
  const int64_t steps = input.size(0), batch = input.size(1);
  TORCH_CHECK_VALUE(std::max<int64_t>(steps, 1) <= kMaxTokens / std::max<int64_t>(batch, 1),
                    kCaller, ": input has ", steps, " steps of ", batch, " rows, but at most ",
                    kMaxTokens, " tokens are supported");
}

}  // namespace

void check_tensor(const char* name, const OptionalTensor& tensor, at::IntArrayRef shape,
                  const at::Tensor& input, std::optional<at::ScalarType> dtype) {
  if (!tensor) return;
  check_same_device(kCaller, name, *tensor, "the input", input);
  check_dtype(kCaller, name, *tensor, dtype.value_or(input.scalar_type()));
  check_dense(kCaller, name, *tensor);
  check_shape(kCaller, name, *tensor, shape);
}

Sizes check_layer(const at::Tensor& input, const at::Tensor& weight_ih, const at::Tensor& weight_hh,
                  const Rows& rows, const OptionalTensor& mask, bool highway) {
  check_input(input);
  TORCH_CHECK_VALUE(weight_ih.dim() == 2 && weight_hh.dim() == 2, kCaller,
                    ": weight_ih and weight_hh have shapes ", weight_ih.sizes(), " and ",
                    weight_hh.sizes(), ", but two matrices are expected");
  const int64_t features = weight_ih.size(1), hidden = weight_hh.size(1);
  checked_within(kCaller, "input_size", features, 1, kMaxSize);
  checked_within(kCaller, "hidden_size", hidden, 1, kMaxSize);
  TORCH_CHECK_VALUE(input.size(2) == features, kCaller, ": input has ", input.size(2),
                    " features, but input_size is ", features);
  const int64_t tokens = input.size(0) * input.size(1);
  TORCH_CHECK_VALUE(!rows.starts || (rows.lengths && input.size(1) == 1 && rows.longest >= 1 &&
                                     rows.longest <= tokens && rows.starts->numel() >= 1 &&
                                     rows.starts->numel() <= kMaxTokens),
                    kCaller, ": input has shape ", input.sizes(), " and longest is ", rows.longest,
                    ", but with starts, [tokens, 1, features], lengths, at least one row and a "
                    "longest from 1 to tokens are expected");
  const Sizes sizes{.steps = rows.starts ? rows.longest : input.size(0),
                    .batch = rows.starts ? rows.starts->numel() : input.size(1),
                    .tokens = tokens,
                    .features = features,
                    .hidden = hidden,
                    .padded = round_up(hidden, kAlignment),
                    .gates = gate_count(highway),
                    .projections = projection_count(highway),
                    .saved = saved_count(highway)};
  check_tensor("weight_ih", weight_ih, {sizes.projections * hidden, features}, input);
  check_tensor("weight_hh", weight_hh, {sizes.gates * hidden, hidden}, input);
  check_tensor("lengths", rows.lengths, {sizes.batch}, input, at::kInt);
  check_tensor("starts", rows.starts, {sizes.batch}, input, at::kInt);
  check_tensor("mask", mask, {sizes.batch, hidden}, input, acc_type(input.scalar_type()));
  return sizes;
}

void check_lengths(const at::Tensor& lengths, const at::Tensor& input) {
  check_input(input);
  const int64_t batch = input.size(1);
  check_dense(kCaller, "lengths", lengths);
  check_dtype(kCaller, "lengths", lengths,
              at::isIntegralType(lengths.scalar_type(), /*includeBool=*/false) ||
                  lengths.is_floating_point(),
              "an integer or floating-point one");
  TORCH_CHECK_VALUE(lengths.dim() == 1 && lengths.size(0) == batch, kCaller, ": lengths has shape ",
                    lengths.sizes(), ", but the input has ", batch, " rows");
}

void check_length_values(const at::Tensor& lengths, int64_t steps) {
  const auto values = lengths.accessor<double, 1>();
  for (int64_t row = 0; row < values.size(0); ++row) {
    const double length = values[row];
    const auto found = [&] {
      return c10::str(kCaller, ": lengths[", row, "] is ", std::setprecision(17), length);
    };
    TORCH_CHECK_VALUE(length == std::trunc(length), found(), ", but a whole number is expected");
    TORCH_CHECK_VALUE(length >= 0, found(), ", but a length cannot be negative");
    TORCH_CHECK_VALUE(length <= static_cast<double>(steps), found(), ", but the input has ", steps,
                      " steps");
  }
}

}  // namespace highway_ext::rnn
