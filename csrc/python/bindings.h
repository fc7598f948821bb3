// The parts of the pybind11 module.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

namespace highway_ext {

// A function is null if its file was left out, by a CPU-only build or a JIT build of some families.
[[gnu::weak]] void bind_conv(pybind11::module_& module);
[[gnu::weak]] void bind_conv_paths(pybind11::module_& module);
[[gnu::weak]] void bind_cpu(pybind11::module_& module);
[[gnu::weak]] void bind_cuda(pybind11::module_& module);
[[gnu::weak]] void bind_dlpack_export(pybind11::module_& module);
[[gnu::weak]] void bind_dlpack_import(pybind11::module_& module);
[[gnu::weak]] void bind_histogram(pybind11::module_& module);
[[gnu::weak]] void bind_histogram_paths(pybind11::module_& module);
[[gnu::weak]] void bind_int8(pybind11::module_& module);
void bind_int8_tape(pybind11::module_& module);
[[gnu::weak]] void bind_int8_paths(pybind11::module_& module);
[[gnu::weak]] void bind_rnn(pybind11::module_& module);
[[gnu::weak]] void bind_rnn_paths(pybind11::module_& module);

}  // namespace highway_ext
