// Registers the recurrent operators. Their fake kernels and second derivative are in Python.
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "rnn/ops.h"

namespace highway_ext::rnn {
namespace {

using Values = std::vector<c10::IValue>;

// The dispatcher's stack may hold other values below an operator's own.
Values pop_arguments(const c10::OperatorHandle& handle, Values* values) {
  const auto first = values->end() - static_cast<int64_t>(handle.schema().arguments().size());
  Values arguments(std::make_move_iterator(first), std::make_move_iterator(values->end()));
  values->erase(first, values->end());
  return arguments;
}

void boxed_run(const c10::OperatorHandle& handle, Values* values) {
  const Results results = run(Stack::unboxed(pop_arguments(handle, values)));
  values->insert(values->end(), {results.output, results.h_n, results.c_n});
}

void boxed_forward(const c10::OperatorHandle& handle, Values* values) {
  const Values arguments = pop_arguments(handle, values);
  const Results results = forward(Stack::unboxed(arguments), arguments.back().toBool());
  values->insert(values->end(), {results.output, results.h_n, results.c_n, results.saved});
}

void boxed_backward(const c10::OperatorHandle& handle, Values* values) {
  const Values arguments = pop_arguments(handle, values);
  const c10::IValue* next = &arguments[Stack::kArguments];
  const auto tensor = [&] { return (next++)->toOptional<at::Tensor>(); };
  const Incoming incoming{.grad_output = tensor(),
                          .grad_h_n = tensor(),
                          .grad_c_n = tensor(),
                          .output = tensor(),
                          .saved = (next++)->toTensor(),
                          .wanted = next->toIntVector()};
  values->emplace_back(backward(Stack::unboxed(arguments), incoming));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(highway_ext, library) {
  library.def("lstm_lengths(Tensor lengths, Tensor input) -> Tensor");
  library.def("lstm_joining(Tensor batch_sizes, Device device) -> Tensor");
  const auto define = [&](const char* name, const char* rest) {
    library.def(c10::str(name, "(", Stack::kSchema, rest).c_str());
  };
  define("rnn", ") -> (Tensor, Tensor, Tensor)");
  define("rnn_forward", ", bool save) -> (Tensor, Tensor, Tensor, Tensor)");
  define("rnn_backward",
         ", Tensor? grad_output, Tensor? grad_h_n, Tensor? grad_c_n, Tensor? output, Tensor saved, "
         "int[] wanted, str changed) -> Tensor[]");
}

TORCH_LIBRARY_IMPL(highway_ext, CompositeImplicitAutograd, library) {
  library.impl("rnn", torch::CppFunction::makeFromBoxedFunction<&boxed_run>());
}

// Registered for all devices, so that a wrong or mixed device gets our error, not the dispatcher's.
TORCH_LIBRARY_IMPL(highway_ext, CompositeExplicitAutograd, library) {
  library.impl("lstm_lengths", &prepare_lengths);
  library.impl("lstm_joining", &plan_joining);
  library.impl("rnn_forward", torch::CppFunction::makeFromBoxedFunction<&boxed_forward>());
  library.impl("rnn_backward", torch::CppFunction::makeFromBoxedFunction<&boxed_backward>());
}

// Otherwise a derivative through either pass alone would be zero, with only a warning.
TORCH_LIBRARY_IMPL(highway_ext, Autograd, library) {
  library.impl("rnn_forward", torch::autograd::autogradNotImplementedFallback());
  library.impl("rnn_backward", torch::autograd::autogradNotImplementedFallback());
}

}  // namespace highway_ext::rnn
