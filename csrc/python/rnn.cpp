// The way from nn.LSTM's and nn.GRU's calls to the kernels. One step takes the card a few
// microseconds, so whatever Python would do for each tensor is done here.
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "python/bindings.h"
#include "rnn/plain.h"

namespace highway_ext {
namespace {

using rnn::PlainCall;
using rnn::PlainLayer;
using Tensors = std::vector<at::Tensor>;

// These are the fields of a PlainLayer.
using Attributes = std::tuple<bool, int64_t, int64_t, int64_t, bool, bool, bool, double>;

PlainLayer layer_of(const Attributes& attributes) {
  return std::apply([](auto... fields) { return PlainLayer{fields...}; }, attributes);
}

// A subclass, such as a sharded or quantized weight, knows PyTorch's operator and not ours.
OptionalTensor plain_tensor(py::handle value) {
  if (!THPVariable_CheckExact(value.ptr())) return std::nullopt;
  return THPVariable_Unpack(value.ptr());
}

std::optional<Tensors> plain_tensors(py::handle values) {
  if (!py::isinstance<py::tuple>(values) && !py::isinstance<py::list>(values)) return std::nullopt;
  Tensors tensors;
  for (const py::handle value : values) {
    OptionalTensor tensor = plain_tensor(value);
    if (!tensor) return std::nullopt;
    tensors.push_back(*std::move(tensor));
  }
  return tensors;
}

std::optional<Tensors> state_of(py::handle hx, bool is_gru) {
  if (hx.is_none()) return Tensors{};
  std::optional<Tensors> state = plain_tensors(is_gru ? py::make_tuple(hx) : hx);
  return state && state->size() == (is_gru ? 1U : 2U) ? state : std::nullopt;
}

bool is_faster(const Attributes& attributes, py::handle input, const OptionalTensor& batch_sizes) {
  const OptionalTensor data = plain_tensor(input);
  return data && PlainCall(layer_of(attributes), *data, batch_sizes).is_faster();
}

bool is_ordinary(const Attributes& attributes, const at::Tensor& input,
                 const OptionalTensor& batch_sizes, py::handle weights, py::handle hx) {
  const PlainLayer layer = layer_of(attributes);
  const std::optional<Tensors> flat = plain_tensors(weights), state = state_of(hx, layer.is_gru);
  return flat && state && PlainCall(layer, input, batch_sizes).is_ordinary(*flat, *state);
}

// Returns what the layer's `forward` returns, or None if the call is not ordinary.
py::object run(const Attributes& attributes, py::handle input, py::handle weights, py::handle hx,
               py::handle resets) {
  const PlainLayer layer = layer_of(attributes);
  const OptionalTensor data = plain_tensor(input), flags = plain_tensor(resets);
  std::optional<Tensors> flat = plain_tensors(weights);
  const std::optional<Tensors> state = state_of(hx, layer.is_gru);
  if (!data || !flat || !state || (!flags && !resets.is_none())) return py::none();
  const PlainCall call(layer, *data, std::nullopt);
  if (!call.is_ordinary(*flat, *state)) return py::none();
  std::optional<rnn::Results> results;
  {
    const py::gil_scoped_release without_gil;
    results = call.run(*std::move(flat), *state, flags);
  }
  if (!results) return py::none();
  if (layer.is_gru) return py::make_tuple(results->output, results->h_n);
  return py::make_tuple(results->output, py::make_tuple(results->h_n, results->c_n));
}

}  // namespace

void bind_rnn(py::module_& module) {
  module.def("_rnn_is_faster", &is_faster);
  module.def("_rnn_is_ordinary", &is_ordinary);
  module.def("_rnn_run", torch::wrap_pybind_function(&run));
  module.def("_rnn_prefer_kernels", &rnn::prefer_kernels);
  module.def(
      "_rnn_is_faster_on_gpu",
      [](bool is_gru, int64_t hidden, int64_t batch, int64_t steps, at::ScalarType dtype,
         bool trains, bool is_ragged, bool is_single, bool tf32) {
        return rnn::is_faster_on_gpu(
            {is_gru, hidden, batch, steps, dtype, trains, is_ragged, is_single}, tf32);
      },
      py::arg("is_gru"), py::arg("hidden"), py::arg("batch"), py::arg("steps"), py::arg("dtype"),
      py::arg("trains"), py::arg("is_ragged"), py::arg("is_single"), py::arg("tf32"));
}

}  // namespace highway_ext
