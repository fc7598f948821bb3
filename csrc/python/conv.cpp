#include "include/highway_ext/conv.h"

#include <torch/csrc/utils/pybind.h>

#include <string>
#include <variant>
#include <vector>

#include "python/bindings.h"

namespace highway_ext {
namespace {

using Sizes = std::vector<int64_t>;
using Window = std::variant<int64_t, Sizes>;
using Padding = std::variant<int64_t, Sizes, std::string>;
using Flag = std::optional<bool>;

at::IntArrayRef listed(const Window& window) {
  return std::visit([](const auto& values) { return at::IntArrayRef(values); }, window);
}

// Calls `function` with the padding as a list or as a name.
template <typename Function>
at::Tensor with_padding(const Padding& padding, Function function) {
  if (const auto* name = std::get_if<std::string>(&padding)) {
    return function(std::string_view(*name));
  }
  if (const auto* sizes = std::get_if<Sizes>(&padding)) return function(at::IntArrayRef(*sizes));
  return function(at::IntArrayRef(std::get<int64_t>(padding)));
}

at::Tensor backward(const Sizes& weight_size, const at::Tensor& grad_output,
                    const at::Tensor& input, const Padding& padding, const Window& stride,
                    const Window& dilation, int64_t groups, Flag benchmark, Flag deterministic,
                    Flag allow_tf32) {
  return with_padding(padding, [&](auto sides) {
    return conv_backward_weight(input, weight_size, grad_output, listed(stride), sides,
                                listed(dilation), groups, {benchmark, deterministic, allow_tf32});
  });
}

at::Tensor backward_input(const Sizes& input_size, const at::Tensor& grad_output,
                          const at::Tensor& weight, const Padding& padding, const Window& stride,
                          const Window& dilation, int64_t groups, Flag benchmark,
                          Flag deterministic, Flag allow_tf32) {
  return with_padding(padding, [&](auto sides) {
    return conv_backward_input(input_size, weight, grad_output, listed(stride), sides,
                               listed(dilation), groups, {benchmark, deterministic, allow_tf32});
  });
}

}  // namespace

void bind_conv(py::module_& module) {
  const auto define = [&](const char* name, auto function, const char* size, const char* factor,
                          const char* doc) {
    // Releasing the GIL also keeps ScopedSettings from deadlocking.
    module.def(name, function, py::arg(size), py::arg("grad_output"), py::arg(factor),
               py::arg("padding"), py::arg("stride"), py::arg("dilation"), py::arg("groups"),
               py::arg("benchmark"), py::arg("deterministic"), py::arg("allow_tf32") = py::none(),
               py::call_guard<py::gil_scoped_release>(), doc);
  };
  define("backward", &backward, "weight_size", "input",
         "conv_backward_weight, with padding before stride.");
  define("backward_input", &backward_input, "input_size", "weight",
         "conv_backward_input, with padding before stride.");
}

}  // namespace highway_ext
