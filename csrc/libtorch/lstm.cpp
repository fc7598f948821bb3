#include "include/highway_ext/lstm.h"

#include "common/checks.h"
#include "rnn/ops.h"
#include "rnn/plain.h"

namespace highway_ext {
namespace {

OptionalTensor unless_undefined(const at::Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

rnn::Stack stack_on(const char* caller, const at::Tensor& input, const at::Tensor& lengths) {
  TORCH_CHECK_VALUE(input.defined(), caller, ": input is undefined, but a tensor is expected");
  rnn::Stack stack{.input = input, .dtype = rnn::autocast_dtype(input)};
  if (lengths.defined()) stack.lengths = rnn::prepare_lengths(lengths.resolve_neg(), input);
  return stack;
}

void add_weight(const char* caller, const char* name, const at::Tensor& weight, rnn::Stack& stack) {
  TORCH_CHECK_VALUE(weight.defined(), caller, ": ", name,
                    " is undefined, but a tensor is expected");
  stack.weights.push_back(weight);
}

}  // namespace

HighwayLSTMResult highway_lstm(const at::Tensor& input, const at::Tensor& weight_ih,
                               const at::Tensor& weight_hh, const HighwayLSTMOptions& options) {
  constexpr const char* kCaller = "highway_lstm";
  rnn::Stack stack = stack_on(kCaller, input, options.lengths());
  add_weight(kCaller, "weight_ih", weight_ih, stack);
  add_weight(kCaller, "weight_hh", weight_hh, stack);
  stack.has_bias_ih = options.bias_ih().defined(), stack.has_bias_hh = options.bias_hh().defined();
  if (stack.has_bias_ih) stack.weights.push_back(options.bias_ih());
  if (stack.has_bias_hh) stack.weights.push_back(options.bias_hh());
  if (options.h_0().defined()) stack.h_0 = options.h_0().unsqueeze(0);
  if (options.c_0().defined()) stack.c_0 = options.c_0().unsqueeze(0);
  stack.cell = options.highway() ? "highway" : "lstm";
  stack.reverse = {checked_choice(kCaller, "direction", options.direction(),
                                  {"forward", "backward"}) == "backward"
                       ? 1
                       : 0};
  const rnn::Results results = rnn::run(stack);
  return {results.output, results.h_n.squeeze(0), results.c_n.squeeze(0)};
}

RecurrentStackResult recurrent_stack(const at::Tensor& input, at::TensorList parameters,
                                     const RecurrentStackOptions& options) {
  constexpr const char* kCaller = "recurrent_stack";
  rnn::Stack stack = stack_on(kCaller, input, options.lengths());
  for (const at::Tensor& parameter : parameters)
    add_weight(kCaller, "a parameter", parameter, stack);
  stack.has_bias_ih = stack.has_bias_hh = options.bias();
  stack.h_0 = unless_undefined(options.h_0());
  stack.c_0 = unless_undefined(options.c_0());
  stack.resets = unless_undefined(options.resets());
  stack.cell = checked_choice(kCaller, "cell", options.cell(), {"lstm", "gru", "highway"});
  const std::string_view direction =
      checked_choice(kCaller, "direction", options.direction(),
                     {"forward", "backward", "alternating", "bidirectional"});
  stack.ways = direction == "bidirectional" ? 2 : 1;
  for (size_t index = 0; index < parameters.size() / (options.bias() ? 4 : 2); ++index) {
    const bool reverse = direction == "backward" || (direction != "forward" && index % 2 == 1);
    stack.reverse.push_back(reverse ? 1 : 0);
  }
  const rnn::Results results = rnn::run(stack);
  return {results.output, results.h_n, stack.cell == "gru" ? at::Tensor() : results.c_n};
}

}  // namespace highway_ext
