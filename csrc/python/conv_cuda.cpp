#include "conv/cuda/paths.h"
#include "python/bindings.h"

namespace highway_ext {

void bind_conv_paths(pybind11::module_& module) {
  using conv::cuda::Kernel;
  pybind11::enum_<Kernel>(module, "_ConvKernel", pybind11::module_local())
      .value("direct", Kernel::kDirect)
      .value("64x64", Kernel::k64x64)
      .value("128x64", Kernel::k128x64)
      .value("64x128", Kernel::k64x128);
  module.def("_conv_force_kernel", &conv::cuda::force_kernel);
  module.def("_conv_last_kernel", &conv::cuda::last_kernel);
}

}  // namespace highway_ext
