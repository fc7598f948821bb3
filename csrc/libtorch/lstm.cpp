#include "include/highway_ext/lstm.h"

#include "libtorch/arguments.h"
#include "rnn/ops.h"

namespace highway_ext {

HighwayLSTMResult highway_lstm(const at::Tensor& input, const at::Tensor& weight_ih,
                               const at::Tensor& weight_hh, const HighwayLSTMOptions& options) {
  const libtorch::Arguments check{"highway_lstm"};
  const at::Tensor tokens = check.tensor("input", input);
  const bool reverse = checked_choice(check.caller, "direction", options.direction(),
                                      {"forward", "backward"}) == "backward";
  std::optional<at::Tensor> lengths = check.optional_tensor("lengths", options.lengths());
  if (lengths) lengths = rnn::prepare_lengths(*lengths, tokens);
  const auto [output, h_n, c_n, gates, cells] = rnn::forward(
      tokens, check.tensor("weight_ih", weight_ih), check.tensor("weight_hh", weight_hh),
      check.optional_tensor("bias_ih", options.bias_ih()),
      check.optional_tensor("bias_hh", options.bias_hh()),
      check.optional_tensor("h_0", options.h_0()), check.optional_tensor("c_0", options.c_0()),
      lengths, /*mask=*/std::nullopt, options.highway(), reverse, /*save=*/false);
  return {output, h_n, c_n};
}

}  // namespace highway_ext
