#include "common/cuda/limits.h"
#include "common/portable.h"
#include "python/bindings.h"

namespace highway_ext {

namespace py = pybind11;

void bind_cuda(py::module_& module) {
  py::enum_<Dtype>(module, "_Dtype", py::module_local())
      .value("float16", Dtype::kFloat16)
      .value("bfloat16", Dtype::kBFloat16)
      .value("float32", Dtype::kFloat32)
      .value("float64", Dtype::kFloat64);
  py::enum_<Tier> tiers(module, "_Tier", py::module_local());
  for (size_t i = 0; i < kTierNames.size(); ++i) tiers.value(kTierNames[i], static_cast<Tier>(i));
  py::class_<Device>(module, "_Device", py::module_local())
      .def(py::init<Tier, int, int, bool, decltype(Device::resident_clusters)>())
      .def_readonly("tier", &Device::tier)
      .def_readonly("multiprocessors", &Device::multiprocessors)
      .def_readonly("shared_bytes", &Device::shared_bytes)
      .def_readonly("resident_clusters", &Device::resident_clusters);
  module.def("_within_limits", &within_limits);
  module.def("_current_device", &current_device);
}

}  // namespace highway_ext
