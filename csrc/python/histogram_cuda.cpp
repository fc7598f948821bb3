#include "histogram/paths_cuda.h"
#include "python/bindings.h"

namespace highway_ext {

void bind_histogram_paths(pybind11::module_& module) {
  module.def("_histogram_force", &histogram::force);
}

}  // namespace highway_ext
