// The one autograd node of a whole stack.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/custom_function.h>

#include "rnn/checks.h"
#include "rnn/ops.h"

namespace highway_ext::rnn {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

c10::OperatorHandle operator_named(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
}

Results dispatch_forward(const Stack& stack, bool save) {
  static const c10::OperatorHandle handle = operator_named("highway_ext::rnn_forward");
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  std::vector<c10::IValue> values = stack.boxed();
  values.emplace_back(save);
  handle.callBoxed(values);
  return {values[0].toTensor(), values[1].toTensor(), values[2].toTensor(), values[3].toTensor()};
}

// `changed` names the part of the initial state that a second derivative would need, but lacks.
variable_list dispatch_backward(const Stack& stack, const Incoming& incoming,
                                const std::string& changed) {
  static const c10::OperatorHandle handle = operator_named("highway_ext::rnn_backward");
  std::optional<at::AutoDispatchBelowADInplaceOrView> below_autograd;
  if (!at::GradMode::is_enabled()) below_autograd.emplace();
  std::vector<c10::IValue> values = stack.boxed();
  values.insert(values.end(), {incoming.grad_output, incoming.grad_h_n, incoming.grad_c_n,
                               incoming.output, incoming.saved, incoming.wanted, changed});
  handle.callBoxed(values);
  return values[0].toTensorVector();
}

OptionalTensor if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

int64_t version_of(const OptionalTensor& tensor) {
  return tensor && !tensor->is_inference() ? tensor->_version() : 0;
}

// The tensors that have gradients: the input, the weights, and then any of h_0 and c_0.
variable_list sources_of(const Stack& stack) {
  variable_list sources{stack.input};
  sources.insert(sources.end(), stack.weights.begin(), stack.weights.end());
  for (const OptionalTensor& state : {stack.h_0, stack.c_0}) {
    if (state) sources.push_back(*state);
  }
  return sources;
}

// The stack's optional tensors that have no gradient.
constexpr std::array kConstants{&Stack::lengths, &Stack::starts, &Stack::resets, &Stack::masks,
                                &Stack::keep};

struct RecurrentStack : torch::autograd::Function<RecurrentStack> {
  // Only a second derivative reads h_0 and c_0. Saving them as autograd does would forbid changing
  // a state in place before any backward pass, so they are held with their versions instead.
  static variable_list forward(AutogradContext* context, at::TensorList /*sources*/,
                               const Stack& stack) {
    const Results results = dispatch_forward(stack, /*save=*/true);
    const bool reads_output = cell_named(stack.cell).value().reads_output;
    Stack rest = stack;
    variable_list saved = std::exchange(rest.weights, {});
    for (const auto constant : kConstants) {
      saved.push_back(std::exchange(rest.*constant, std::nullopt).value_or(at::Tensor()));
    }
    saved.insert(saved.end(), {std::exchange(rest.input, {}), results.saved,
                               reads_output ? results.output : at::Tensor()});
    context->save_for_backward(std::move(saved));
    context->saved_data["rest"] = c10::ivalue::Tuple::create(rest.boxed());
    context->saved_data["versions"] = std::vector{version_of(stack.h_0), version_of(stack.c_0)};
    context->set_materialize_grads(false);
    return {results.output, results.h_n, results.c_n};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    Stack stack = Stack::unboxed(context->saved_data["rest"].toTupleRef().elements().asArrayRef());
    variable_list saved = context->get_saved_variables();
    const auto pop = [&] {
      at::Tensor last = std::move(saved.back());
      saved.pop_back();
      return last;
    };
    const bool has_memory = cell_named(stack.cell).value().has_memory;
    Incoming incoming{if_defined(grads[0]),
                      if_defined(grads[1]),
                      has_memory ? if_defined(grads[2]) : std::nullopt,
                      if_defined(pop()),
                      pop(),
                      {}};
    stack.input = pop();
    for (auto constant = kConstants.rbegin(); constant != kConstants.rend(); ++constant) {
      stack.** constant = if_defined(pop());
    }
    stack.weights = std::move(saved);

    // The place among the sources of each entry of `wanted`, or zero for a state that is absent.
    const size_t count = stack.weights.size(), c_0_place = count + (stack.h_0 ? 2 : 1);
    std::vector<size_t> places{0, stack.h_0 ? count + 1 : 0, stack.c_0 ? c_0_place : 0};
    for (size_t weight = 1; weight <= count; ++weight) places.push_back(weight);
    for (const size_t place : places) {
      const bool exists = place > 0 || incoming.wanted.empty();
      incoming.wanted.push_back(exists && context->needs_input_grad(place) ? 1 : 0);
    }

    variable_list results(c_0_place + (stack.c_0 ? 2 : 1));
    const std::string changed = release_state(context, stack, grads);
    const variable_list wanted = dispatch_backward(stack, incoming, changed);
    auto next = wanted.begin();
    for (size_t entry = 0; entry < places.size(); ++entry) {
      if (incoming.wanted[entry] != 0) results[places[entry]] = *next++;
    }
    return results;
  }

  // Takes h_0 and c_0 out of the stack, unless the pass may be done again in plain operations.
  // Returns the names of those that have been changed in place.
  static std::string release_state(AutogradContext* context, Stack& stack,
                                   const variable_list& grads) {
    const bool is_batched = std::any_of(grads.begin(), grads.end(), [](const at::Tensor& grad) {
      return grad.defined() && grad.key_set().has(c10::DispatchKey::Batched);
    });
    if (!at::GradMode::is_enabled() && !is_batched) {
      stack.h_0 = stack.c_0 = std::nullopt;
      return {};
    }
    const std::vector<int64_t> versions = context->saved_data["versions"].toIntVector();
    const bool h = versions[0] != version_of(stack.h_0), c = versions[1] != version_of(stack.c_0);
    return h && c ? "h_0 and c_0" : h ? "h_0" : c ? "c_0" : "";
  }
};

}  // namespace

Results run(const Stack& stack) {
  const variable_list sources = sources_of(stack);
  bool is_tracked = false;
  for (const at::Tensor& source : sources) {
    if (!source.defined()) continue;
    TORCH_CHECK_NOT_IMPLEMENTED(!source._fw_grad(/*level=*/0).defined(), kCaller,
                                ": the operator has no forward-mode derivative");
    is_tracked |= source.requires_grad();
  }
  if (!is_tracked || !at::GradMode::is_enabled()) {
    Results results = dispatch_forward(stack, /*save=*/false);
    results.saved.reset();
    return results;
  }
  const variable_list results = RecurrentStack::apply(at::TensorList(sources), stack);
  return {results[0], results[1], results[2], {}};
}

}  // namespace highway_ext::rnn
