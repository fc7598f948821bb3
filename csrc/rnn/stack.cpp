#include "rnn/stack.h"

namespace highway_ext::rnn {

Stack Stack::unboxed(at::ArrayRef<c10::IValue> values) {
  const c10::IValue* next = values.data();
  const auto tensor = [&] { return (next++)->toOptional<at::Tensor>(); };
  // The initialisers of a braced list are evaluated in order.
  return {.input = (next++)->toTensor(),
          .weights = (next++)->toTensorVector(),
          .h_0 = tensor(),
          .c_0 = tensor(),
          .lengths = tensor(),
          .starts = tensor(),
          .resets = tensor(),
          .masks = tensor(),
          .keep = tensor(),
          .scales = (next++)->toDoubleVector(),
          .longest = (next++)->toSymInt(),
          .cell = (next++)->toStringRef(),
          .ways = (next++)->toInt(),
          .reverse = (next++)->toIntVector(),
          .has_bias_ih = (next++)->toBool(),
          .has_bias_hh = (next++)->toBool(),
          .has_weight_hr = (next++)->toBool(),
          .follows_matmul = (next++)->toBool(),
          .dtype = next->toOptional<at::ScalarType>()};
}

std::vector<c10::IValue> Stack::boxed() const {
  return {input,         weights,        h_0,     c_0,  lengths, starts,  resets,      masks,
          keep,          scales,         longest, cell, ways,    reverse, has_bias_ih, has_bias_hh,
          has_weight_hr, follows_matmul, dtype};
}

}  // namespace highway_ext::rnn
