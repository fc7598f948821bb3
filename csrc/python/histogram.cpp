#include <torch/csrc/utils/pybind.h>

#include "histogram/backend.h"
#include "histogram/channels.h"
#include "python/bindings.h"

namespace highway_ext {

void bind_histogram(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> unlocked;
  module.def("computeHistogram", &histogram::count_channels, py::arg("tensor"),
             py::arg("bins") = 256, unlocked,
             "float32 counts [channels, bins], between each channel's own extremes.");
  module.def("matchHistogram", &histogram::match_channels, py::arg("features"),
             py::arg("histogram"), unlocked,
             "Overwrites each sample with its matched bin's index, divided by the number of bins.");
#ifdef HIGHWAY_EXT_WITH_CUDA
  module.def("_histogram_set_cramped", &histogram::set_cramped);
#endif
}

}  // namespace highway_ext
