#include "int8/cuda/paths.h"
#include "int8/cuda/plan.h"
#include "python/bindings.h"

namespace highway_ext {
namespace {

namespace py = pybind11;
using int8::TypedImages;
using int8::cuda::HopperPlan;
using int8::cuda::Kernel;
using int8::cuda::Kind;

TypedImages channels_last(int batch, int channels, int height, int width) {
  const int64_t row = int64_t{width} * channels;
  return {{nullptr, batch, channels, height, width, row * height, 1, row, channels},
          int8::Element::kInt8};
}

// Plans a square int8 layer that is padded by half its filter.
std::optional<HopperPlan> plan_square(const Device& device, int batch, int inputs, int size,
                                      int outputs, int filter, int stride, bool residual,
                                      std::optional<int> columns) {
  static std::array<std::byte, int8::cuda::kVectorBytes> never_read alignas(
      int8::cuda::kVectorBytes);
  const int output_size = (size + filter / 2 * 2 - filter) / stride + 1;
  int8::ConvolveArgs args{};
  args.filter = {outputs, inputs, 1, {filter, filter}, {stride, stride}, {1, 1}, true};
  args.padding = {filter / 2, filter / 2};
  args.input = channels_last(batch, inputs, size, size);
  args.residual = args.output = channels_last(batch, outputs, output_size, output_size);
  if (residual) args.residual.data = never_read.data();
  return int8::cuda::plan_hopper(args, int8::cuda::layout_of(args.filter), device, columns);
}

}  // namespace

void bind_int8_paths(py::module_& module) {
  py::enum_<Kind>(module, "_Int8Kind", py::module_local())
      .value("dense", Kind::kDense)
      .value("stem", Kind::kStem)
      .value("depthwise", Kind::kDepthwise);
  py::class_<Kernel>(module, "_Int8Kernel", py::module_local())
      .def_readonly("kind", &Kernel::kind)
      .def_readonly("tier", &Kernel::tier);
  py::class_<HopperPlan>(module, "_Int8Plan", py::module_local())
      .def_readonly("columns", &HopperPlan::columns)
      .def_readonly("n_tiles", &HopperPlan::n_tiles)
      .def_readonly("parts", &HopperPlan::parts)
      .def_readonly("pitch", &HopperPlan::pitch)
      .def_readonly("m_tiles", &HopperPlan::m_tiles)
      .def_readonly("part_m_tiles", &HopperPlan::part_m_tiles)
      .def_readonly("strip_taps", &HopperPlan::strip_taps)
      .def_readonly("strip_slots", &HopperPlan::strip_slots)
      .def_readonly("weight_slots", &HopperPlan::weight_slots)
      .def_readonly("resident", &HopperPlan::resident)
      .def_readonly("shared_bytes", &HopperPlan::shared_bytes);
  module.def("_int8_plan", &plan_square);
  module.def("_int8_force", &int8::cuda::force);
  module.def("_int8_last_kernel", &int8::cuda::last_kernel);
}

}  // namespace highway_ext
