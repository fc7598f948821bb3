// The functions that an int8 layer uses at every call. torch.ops would add several microseconds.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "int8/kept_block.h"
#include "int8/timing.h"
#include "python/bindings.h"

namespace highway_ext {
namespace {

using int8::KeptBlock;
using OptionalDtype = std::optional<at::ScalarType>;

// Returns the buffers with these names. A name that has no tensor gives a null source.
int8::Sources sources_in(const py::dict& buffers, const py::tuple& names) {
  int8::Sources sources;
  for (const py::handle name : names) {
    PyObject* buffer = PyDict_GetItem(buffers.ptr(), name.ptr());
    const bool present = buffer != nullptr && buffer != Py_None && THPVariable_Check(buffer);
    sources.push_back(present ? &THPVariable_Unpack(buffer) : nullptr);
  }
  return sources;
}

// Returns null if a source is not plain. `storages` are the sources' own, in any order: while they
// exist, a storage that nothing else refers to has a count of two in every release of torch.
std::unique_ptr<KeptBlock> watch_sources(const py::dict& buffers, const py::tuple& names,
                                         const py::list& /*storages*/, int8::Settings settings) {
  const int8::Sources sources = sources_in(buffers, names);
  if (sources.empty() || sources.front() == nullptr) return nullptr;
  std::vector<bool> lent;
  for (const at::Tensor* source : sources) {
    if (source != nullptr && !int8::is_plain(*source)) return nullptr;
    lent.push_back(source != nullptr &&
                   (source->use_count() > 1 || source->storage().use_count() > 2));
  }
  return std::make_unique<KeptBlock>(sources, lent, std::move(settings));
}

// Does what `serves` does for several layers, given a KeptBlock and the buffers of each.
bool all_serve(const py::list& blocks, const py::list& buffers, const py::tuple& names) {
  for (size_t i = 0; i < blocks.size(); ++i) {
    if (!blocks[i].cast<KeptBlock&>().serves(sources_in(buffers[i], names))) return false;
  }
  return true;
}

// Calls an operator that takes `Leading` and then the arguments of int8_convolve, with no autograd.
template <typename... Leading>
void bind_convolving(py::module_& module, const char* name, const char* operator_name) {
  using Sizes = std::vector<int64_t>;
  using Tensor = const at::Tensor&;
  using Optional = const OptionalTensor&;
  using Signature = at::Tensor(Leading..., const std::string&, Tensor, Tensor, Optional, Optional,
                               Optional, at::IntArrayRef, at::IntArrayRef, int8::Padding,
                               at::IntArrayRef, int64_t, int64_t, std::optional<bool>);
  const auto call =
      [operator_name](Leading... leading, const std::string& caller, Tensor input, Tensor prepared,
                      Optional residual, Optional gain, Optional shift, const Sizes& weight_shape,
                      const Sizes& stride, const std::optional<Sizes>& sides, const Sizes& dilation,
                      int64_t groups, at::ScalarType out_dtype, std::optional<bool> channels_last) {
        static const auto handle =
            c10::Dispatcher::singleton().findSchemaOrThrow(operator_name, "").typed<Signature>();
        const py::gil_scoped_release unlocked;
        const at::AutoDispatchBelowAutograd untracked;
        return handle.call(leading..., caller, input, prepared, residual, gain, shift, weight_shape,
                           stride, sides ? int8::Padding(*sides) : int8::Padding(), dilation,
                           groups, static_cast<int64_t>(out_dtype), channels_last);
      };
  module.def(name, torch::wrap_pybind_function(call));
}

}  // namespace

void bind_int8(py::module_& module) {
  bind_convolving<>(module, "_int8_convolve", "highway_ext::int8_convolve");
  bind_convolving<const at::Tensor&, const at::Tensor&, const at::Tensor&>(
      module, "_int8_straight_through", "highway_ext::int8_straight_through");
  py::class_<int8::Settings>(module, "_Int8Settings", py::module_local())
      .def(py::init<std::vector<int64_t>, std::vector<int64_t>, int64_t, at::ScalarType,
                    OptionalDtype, OptionalDtype, std::optional<std::string>, bool>(),
           py::arg("stride"), py::arg("dilation"), py::arg("groups"), py::arg("input_dtype"),
           py::arg("residual_dtype"), py::arg("out_dtype"), py::arg("activation"),
           py::arg("residual_last"));
  py::class_<KeptBlock>(module, "_Int8KeptBlock", py::module_local())
      .def("fill", &KeptBlock::fill)
      .def("serves", [](KeptBlock& kept, const py::dict& buffers,
                        const py::tuple& names) { return kept.serves(sources_in(buffers, names)); })
      .def("is_of", [](const KeptBlock& kept, const py::dict& buffers,
                       const py::tuple& names) { return kept.is_of(sources_in(buffers, names)); })
      .def("is_in_a_graph", &KeptBlock::is_in_a_graph)
      .def("has_settled", &KeptBlock::has_settled);
  module.def("_int8_all_serve", &all_serve);
  bind_int8_tape(module);
  module.def("_int8_is_plain", &int8::is_plain);
  module.def("_int8_suspend_timing", &int8::suspend_timing);
  module.def("_int8_watch", &watch_sources);
}

}  // namespace highway_ext
