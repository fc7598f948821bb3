// Recording and running tapes, for the programs of a quantized model.
#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "common/tensors.h"
#include "int8/tape.h"
#include "int8/watch.h"
#include "python/bindings.h"

namespace highway_ext {
namespace {

using int8::Tape;
using Tensors = std::vector<at::Tensor>;

// Returns all that the operators ask of these tensors but their values. Returns None if something
// has to see each operator: a mode, a tracer, a transform or a subclass.
py::object form_of(const py::sequence& tensors) {
  const c10::DispatchKeySet extra =
      c10::impl::tls_local_dispatch_key_set().included_ - c10::default_included_set;
  if (!extra.empty() || at::impl::torch_function_mode_enabled()) return py::none();
  c10::SmallVector<int64_t, 64> form;
  for (const py::handle each : tensors) {
    if (!THPVariable_CheckExact(each.ptr())) return py::none();
    const at::Tensor& x = THPVariable_Unpack(each.ptr());
    if (!int8::is_plain(x)) return py::none();
    // typed_images_of asks how much room there is after the last element.
    const auto bytes = static_cast<int64_t>(x.itemsize() == 1 ? x.storage().nbytes() : 0);
    form.append({x.dim(), static_cast<int64_t>(x.scalar_type()), x.get_device(),
                 static_cast<int64_t>(reinterpret_cast<uintptr_t>(bytes_of(x)) % 16),
                 bytes > 0 ? bytes - x.storage_offset() : 0});
    form.append(x.sizes().begin(), x.sizes().end());
    form.append(x.strides().begin(), x.strides().end());
  }
  return py::bytes(reinterpret_cast<const char*>(form.data()), form.size_in_bytes());
}

// `function` runs the operators, and returns their results.
std::unique_ptr<Tape> record_tape(const Tensors& inputs, const py::function& function) {
  int8::Recorder recorder(inputs);
  std::optional<int8::Recording> recording = recorder.finish(function().cast<Tensors>());
  return recording ? std::make_unique<Tape>(std::move(*recording)) : nullptr;
}

}  // namespace

void bind_int8_tape(py::module_& module) {
  const auto run = [](Tape& tape, const Tensors& inputs) {
    const py::gil_scoped_release unlocked;
    return tape.run(inputs);
  };
  py::class_<Tape>(module, "_Int8Tape", py::module_local())
      .def("run", torch::wrap_pybind_function(run))
      .def_property_readonly("calls", &Tape::calls);
  module.def("_int8_form_of", &form_of);
  module.def("_int8_record", &record_tape);
}

}  // namespace highway_ext
