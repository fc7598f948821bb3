// Recurrent layers. Autograd differentiates both functions once.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/arg.h>

#include <string>

namespace highway_ext {

// An undefined tensor is an absent one.
struct HighwayLSTMOptions {
  TORCH_ARG(at::Tensor, bias_ih);  // [6 * hidden], or [4 * hidden] without the highway
  TORCH_ARG(at::Tensor, bias_hh);  // [5 * hidden], or [4 * hidden]
  TORCH_ARG(at::Tensor, h_0);      // [batch, hidden]; zeros by default
  TORCH_ARG(at::Tensor, c_0);      // likewise
  TORCH_ARG(at::Tensor, lengths);  // [batch] whole numbers, on the CPU or the input's device
  // Or "backward", which starts at each row's own last token.
  TORCH_ARG(std::string, direction) = "forward";
  // If false, the cell and the parameters are those of torch::nn::LSTM.
  TORCH_ARG(bool, highway) = true;
};

struct HighwayLSTMResult {
  at::Tensor output;    // [steps, batch, hidden], and zero past a row's length
  at::Tensor h_n, c_n;  // [batch, hidden]
};

// Runs one direction of one layer, with the parameters that Python's HighwayLSTM holds for it.
HighwayLSTMResult highway_lstm(const at::Tensor& input,      // [steps, batch, features]
                               const at::Tensor& weight_ih,  // [6 * hidden, features]
                               const at::Tensor& weight_hh,  // [5 * hidden, hidden]
                               const HighwayLSTMOptions& options = {});

// D is 2 for a bidirectional stack, and otherwise 1.
struct RecurrentStackOptions {
  TORCH_ARG(std::string, cell) = "lstm";  // or "gru" or "highway"
  // Or "backward", "bidirectional", or "alternating", in which the even layers run forward.
  TORCH_ARG(std::string, direction) = "forward";
  TORCH_ARG(bool, bias) = true;
  TORCH_ARG(at::Tensor, h_0);      // [layers * D, batch, hidden]; zeros by default
  TORCH_ARG(at::Tensor, c_0);      // likewise; a GRU has none
  TORCH_ARG(at::Tensor, lengths);  // [batch] whole numbers, on the CPU or the input's device
  TORCH_ARG(at::Tensor, resets);   // bool [steps, batch]: where a new sequence starts
};

struct RecurrentStackResult {
  at::Tensor output;    // [steps, batch, D * hidden], and zero past a row's length
  at::Tensor h_n, c_n;  // [layers * D, batch, hidden]. A GRU's c_n is undefined.
};

// Runs a whole stack on [steps, batch, features]. `parameters` are in the order of
// torch::nn::LSTM's and torch::nn::GRU's: each direction's weight_ih, weight_hh, bias_ih, bias_hh.
RecurrentStackResult recurrent_stack(const at::Tensor& input, at::TensorList parameters,
                                     const RecurrentStackOptions& options = {});

}  // namespace highway_ext
