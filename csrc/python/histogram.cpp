#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "histogram/channels.h"
#include "histogram/distance.h"
#include "histogram/references.h"
#include "python/bindings.h"

namespace highway_ext {
namespace {

// Only the installed package's wrappers of these functions take other libraries' arrays.
at::Tensor tensor_of(const char* label, py::handle value) {
  TORCH_CHECK_TYPE(THPVariable_Check(value.ptr()), label, "'s type is ",
                   std::string(py::repr(py::type::of(value))), ", but a Tensor is expected");
  return THPVariable_Unpack(value.ptr());
}

at::Tensor count_channels(py::handle tensor, int64_t bins) {
  const at::Tensor samples = tensor_of("computeHistogram: tensor", tensor);
  const py::gil_scoped_release unlocked;
  return histogram::count_channels(samples, bins);
}

void match_channels(py::handle features, py::handle counts) {
  const at::Tensor samples = tensor_of("matchHistogram: features", features);
  const at::Tensor target = tensor_of("matchHistogram: histogram", counts);
  const py::gil_scoped_release unlocked;
  histogram::match_channels(samples, target);
}

void check_reference(const std::string& caller, const at::Tensor& table, const at::Tensor& summary,
                     int64_t form, at::ScalarType sample_dtype, std::optional<double> nodata,
                     uint8_t screening) {
  histogram::check_stored(caller.c_str(), table, summary, form, sample_dtype, nodata,
                          static_cast<histogram::Screening>(screening));
}

}  // namespace

void bind_histogram(py::module_& module) {
  module.def("computeHistogram", &count_channels, py::arg("tensor"), py::arg("bins") = 256,
             "float32 counts [channels, bins], between each channel's own extremes.");
  module.def("matchHistogram", &match_channels, py::arg("features"), py::arg("histogram"),
             "Overwrites each sample with its matched bin's index, divided by the number of bins.");
  module.def("_histogram_check_reference", &check_reference);
  module.def("_histogram_distance", &histogram::mean_squared_distance,
             py::call_guard<py::gil_scoped_release>());
}

}  // namespace highway_ext
