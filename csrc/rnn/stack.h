// The arguments of the recurrent operators, which run a whole stack of layers.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <optional>
#include <string>
#include <vector>

#include "common/tensors.h"

namespace highway_ext::rnn {

// A layer has one or two *directions*, whose outputs lie side by side. The rows are *padded*, or
// with `starts` they are *joined*: the input is then [tokens, 1, features], and each row begins at
// its start and has at most `longest` tokens, so no time is spent on padding.
struct Stack {
  at::Tensor input;  // [steps, batch, features]
  // For each direction: weight_ih, weight_hh, and then any of bias_ih, bias_hh and weight_hr.
  std::vector<at::Tensor> weights;
  OptionalTensor h_0;      // [directions, batch, h's size]; zeros by default
  OptionalTensor c_0;      // [directions, batch, hidden], if the cell has a memory
  OptionalTensor lengths;  // int32 [batch]
  OptionalTensor starts;   // int32 [batch]
  OptionalTensor resets;   // bool, with the input's first two sizes
  // Shaped like h_0, in the dtype of the sums. It multiplies the h that is fed back.
  OptionalTensor masks;
  // Dropout of the first few layers' outputs. `keep` is a bool for each of their elements, and each
  // of those layers has a scale.
  OptionalTensor keep;
  std::vector<double> scales;
  c10::SymInt longest = 0;
  std::string cell;
  int64_t ways = 1;              // directions in a layer
  std::vector<int64_t> reverse;  // for each direction, whether it runs backward
  bool has_bias_ih = false;
  bool has_bias_hh = false;
  // With it, h has `proj_size` units, and otherwise `hidden`. Only an LSTM on a GPU may have it.
  bool has_weight_hr = false;
  // Whether TF32 follows PyTorch's setting for matrix products, and not that for cuDNN's RNNs.
  bool follows_matmul = false;
  // Autocast's dtype. Any floating tensor that is not float64 then stands for one of this dtype.
  std::optional<at::ScalarType> dtype;

  static constexpr size_t kArguments = 19;
  static constexpr const char* kSchema =
      "Tensor input, Tensor[] weights, Tensor? h_0, Tensor? c_0, Tensor? lengths, Tensor? starts, "
      "Tensor? resets, Tensor? masks, Tensor? keep, float[] scales, SymInt longest, str cell, "
      "int ways, int[] reverse, bool has_bias_ih, bool has_bias_hh, bool has_weight_hr, "
      "bool follows_matmul, int? dtype";

  // These convert from and to the dispatcher's values, in the order of the schema.
  static Stack unboxed(at::ArrayRef<c10::IValue> values);
  std::vector<c10::IValue> boxed() const;
};

struct Results {
  at::Tensor output;  // [steps, batch, ways * h's size], and zero past a row's length
  at::Tensor h_n;     // like h_0
  at::Tensor c_n;     // like c_0, or empty if the cell has no memory
  at::Tensor saved;   // uint8 [tokens, any], for the backward pass
};

// What a backward pass takes besides the stack, whose h_0 and c_0 it does not read.
struct Incoming {
  OptionalTensor grad_output;
  OptionalTensor grad_h_n;
  OptionalTensor grad_c_n;
  OptionalTensor output;  // if the cell reads it
  at::Tensor saved;
  std::vector<int64_t> wanted;  // whether for the input, h_0, c_0 and each of the weights

  static constexpr size_t kFirstWeight = 3;
};

}  // namespace highway_ext::rnn
