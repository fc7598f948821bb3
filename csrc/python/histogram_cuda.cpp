#include "histogram/cuda/paths.h"
#include "python/bindings.h"

namespace highway_ext {

void bind_histogram_paths(pybind11::module_& module) {
  module.def("_histogram_force", &histogram::cuda::force);
}

}  // namespace highway_ext
