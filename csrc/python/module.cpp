// The pybind11 module. Names that start with an underscore are for this package and its tests.
#include "python/bindings.h"

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  using namespace highway_ext;
  // The families' paths use the types that bind_cuda defines.
  for (const auto bind : {bind_cpu, bind_cuda, bind_conv, bind_conv_paths, bind_dlpack_export,
                          bind_dlpack_import, bind_histogram, bind_histogram_paths, bind_int8,
                          bind_int8_paths, bind_rnn, bind_rnn_paths}) {
    if (bind != nullptr) bind(module);
  }
}
