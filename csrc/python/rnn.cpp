// The way from nn.LSTM's and nn.GRU's calls to the kernels. One step takes the card a few
// microseconds, so whatever Python would do for each tensor is done here.
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "python/bindings.h"
#include "rnn/call.h"
#include "rnn/plain.h"

namespace highway_ext {
namespace {

using rnn::PlainCall;
using rnn::PlainLayer;
using Tensors = std::vector<at::Tensor>;

// These are the fields of a PlainLayer.
using Attributes =
    std::tuple<bool, int64_t, int64_t, int64_t, int64_t, bool, bool, bool, double, bool>;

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

py::object as_returned(const rnn::Results& results, bool is_gru) {
  if (is_gru) return py::make_tuple(results.output, results.h_n);
  return py::make_tuple(results.output, py::make_tuple(results.h_n, results.c_n));
}

// Returns nothing for an input that only PyTorch's `forward` takes.
std::optional<bool> is_faster(const Attributes& attributes, py::handle input,
                              const OptionalTensor& batch_sizes) {
  const OptionalTensor data = plain_tensor(input);
  if (!data) return std::nullopt;
  const PlainCall call(layer_of(attributes), *data, batch_sizes);
  return call.is_supported() ? std::optional(call.is_faster()) : std::nullopt;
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
  return results ? as_returned(*results, layer.is_gru) : py::none();
}

// The same on PyTorch's operator. Packed input comes as its four fields, and gives the output's
// data.
py::object run_on_torch(const Attributes& attributes, py::handle weights, py::handle hx,
                        const at::Tensor& input, const OptionalTensor& batch_sizes,
                        const OptionalTensor& sorted_indices,
                        const OptionalTensor& unsorted_indices) {
  const PlainLayer layer = layer_of(attributes);
  const std::optional<Tensors> flat = plain_tensors(weights);
  std::optional<Tensors> state = state_of(hx, layer.is_gru);
  const PlainCall call(layer, input, batch_sizes);
  if (!flat || !state || !call.is_ordinary(*flat, *state)) return py::none();
  const auto reorder = [](at::Tensor& part, const OptionalTensor& indices) {
    if (indices && part.defined()) part = part.index_select(1, *indices);
  };
  rnn::Results results;
  {
    const py::gil_scoped_release without_gil;
    for (at::Tensor& part : *state) reorder(part, sorted_indices);
    results = call.run_on_torch(*flat, *std::move(state));
    reorder(results.h_n, unsorted_indices);
    reorder(results.c_n, unsorted_indices);
  }
  return as_returned(results, layer.is_gru);
}

int64_t saved_bytes_per_token(const std::string& cell, at::ScalarType dtype, bool on_cpu,
                              int64_t hidden, int64_t proj_size, int64_t ways, int64_t layers,
                              int64_t dropped) {
  return rnn::SavedBytes(rnn::cell_named(cell).value(), dtype, on_cpu, hidden, proj_size, ways,
                         layers, dropped)
      .total;
}

}  // namespace

void bind_rnn(py::module_& module) {
  module.def("_rnn_is_faster", &is_faster);
  module.def("_rnn_is_ordinary", &is_ordinary);
  module.def("_rnn_run", torch::wrap_pybind_function(&run));
  module.def("_rnn_run_on_torch", torch::wrap_pybind_function(&run_on_torch));
  module.def("_rnn_saved_bytes_per_token", &saved_bytes_per_token);
  module.def("_rnn_prefer_kernels", &rnn::prefer_kernels);
  py::class_<rnn::Wavefront>(module, "_RnnWavefront", py::module_local())
      .def(py::init<int, int>())
      .def_readonly("lanes", &rnn::Wavefront::lanes)
      .def_readonly("chunk_steps", &rnn::Wavefront::chunk_steps);
  module.def("_rnn_plan_wavefront", &rnn::plan_wavefront);
  module.def("_rnn_force_wavefront", &rnn::force_wavefront);
  module.def(
      "_rnn_is_faster_on_gpu",
      [](bool is_gru, int64_t hidden, int64_t batch, int64_t steps, at::ScalarType dtype,
         bool trains, bool is_ragged, bool has_projection, bool tf32) {
        return rnn::is_faster_on_gpu(
            {is_gru, hidden, batch, steps, dtype, trains, is_ragged, has_projection}, tf32);
      },
      py::arg("is_gru"), py::arg("hidden"), py::arg("batch"), py::arg("steps"), py::arg("dtype"),
      py::arg("trains"), py::arg("is_ragged"), py::arg("has_projection"), py::arg("tf32"));
}

}  // namespace highway_ext
