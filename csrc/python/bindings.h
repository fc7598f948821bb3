// The parts of the pybind11 module.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

namespace highway_ext {

void bind_conv(pybind11::module_& module);
void bind_dlpack_export(pybind11::module_& module);
void bind_dlpack_import(pybind11::module_& module);
void bind_histogram(pybind11::module_& module);
void bind_lstm(pybind11::module_& module);

// Only in a CUDA build.
void bind_conv_paths(pybind11::module_& module);
void bind_device(pybind11::module_& module);
void bind_int8_paths(pybind11::module_& module);
void bind_lstm_paths(pybind11::module_& module);

}  // namespace highway_ext
