// Registers the recurrent operators. Their fake kernels and derivatives are in Python.
#include <torch/library.h>

#include "rnn/ops.h"

namespace highway_ext::rnn {

TORCH_LIBRARY_FRAGMENT(highway_ext, library) {
  library.def("lstm_lengths(Tensor lengths, Tensor input) -> Tensor");
  library.def("lstm_joining(Tensor batch_sizes, Device device) -> Tensor");
  library.def(
      "lstm_forward(Tensor input, Tensor weight_ih, Tensor weight_hh, Tensor? bias_ih, "
      "Tensor? bias_hh, Tensor? h_0, Tensor? c_0, Tensor? lengths, Tensor? mask, bool highway, "
      "bool reverse, bool save, Tensor? starts=None, SymInt longest=0) "
      "-> (Tensor, Tensor, Tensor, Tensor, Tensor)");
  library.def(
      "lstm_backward(Tensor? grad_output, Tensor? grad_h_n, Tensor? grad_c_n, Tensor input, "
      "Tensor weight_ih, Tensor weight_hh, Tensor? lengths, Tensor? mask, Tensor output, "
      "Tensor gates, Tensor cells, bool highway, bool reverse, bool[4] wanted, "
      "Tensor? starts=None, SymInt longest=0) "
      "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)");
}

// Registered for all devices, so that a wrong or mixed device gets our error, not the dispatcher's.
TORCH_LIBRARY_IMPL(highway_ext, CompositeExplicitAutograd, library) {
  library.impl("lstm_lengths", &prepare_lengths);
  library.impl("lstm_joining", &plan_joining);
  library.impl("lstm_forward", &forward);
  library.impl("lstm_backward", &backward);
}

}  // namespace highway_ext::rnn
