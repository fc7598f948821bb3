// The pybind11 module. Importing it also registers the operators. Names that start with an
// underscore are for this package and its tests.
#include "python/bindings.h"

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  highway_ext::bind_conv(module);
  highway_ext::bind_dlpack_export(module);
  highway_ext::bind_dlpack_import(module);
  highway_ext::bind_histogram(module);
  highway_ext::bind_lstm(module);
#ifdef HIGHWAY_EXT_WITH_CUDA
  highway_ext::bind_device(module);
  highway_ext::bind_conv_paths(module);
  highway_ext::bind_int8_paths(module);
  highway_ext::bind_lstm_paths(module);
#endif
}
