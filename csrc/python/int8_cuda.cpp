#include "int8/cuda/tiles.h"
#include "int8/cuda/tuning.h"
#include "python/bindings.h"

namespace highway_ext {
namespace {

namespace py = pybind11;
using int8::TypedImages;
using int8::cuda::Candidate;
using int8::cuda::Generation;
using int8::cuda::HopperPlan;
using int8::cuda::Kernel;
using int8::cuda::Kind;
using int8::cuda::Tile;

TypedImages channels_last(int batch, int channels, int height, int width) {
  const int64_t row = int64_t{width} * channels;
  return {{nullptr, batch, channels, height, width, row * height, 1, row, channels},
          int8::Element::kInt8};
}

// Returns the candidates of a square int8 layer that is padded by half its filter.
std::vector<Candidate> square_candidates(const Device& device, Generation generation, int batch,
                                         int inputs, int size, int outputs, int filter, int stride,
                                         bool residual, bool curved) {
  static std::array<std::byte, int8::cuda::kVectorBytes> never_read alignas(
      int8::cuda::kVectorBytes);
  const int output_size = (size + filter / 2 * 2 - filter) / stride + 1;
  int8::ConvolveArgs args{};
  args.filter = {outputs, inputs, 1, {filter, filter}, {stride, stride}, {1, 1}, true};
  args.padding = {filter / 2, filter / 2};
  args.input = channels_last(batch, inputs, size, size);
  args.residual = args.output = channels_last(batch, outputs, output_size, output_size);
  if (residual) args.residual.data = never_read.data();
  args.filter.curved = curved;
  return int8::cuda::candidates_for(args, int8::cuda::layout_of(args.filter), device, generation);
}

}  // namespace

void bind_int8_paths(py::module_& module) {
  py::enum_<Kind>(module, "_Int8Kind", py::module_local())
      .value("dense", Kind::kDense)
      .value("stem", Kind::kStem)
      .value("depthwise", Kind::kDepthwise);
  py::enum_<Generation>(module, "_Int8Generation", py::module_local())
      .value("pascal", Generation::kPascal)
      .value("turing", Generation::kTuring)
      .value("ampere", Generation::kAmpere)
      .value("hopper", Generation::kHopper);
  py::class_<Kernel>(module, "_Int8Kernel", py::module_local())
      .def_readonly("kind", &Kernel::kind)
      .def_readonly("generation", &Kernel::generation)
      .def_readonly("tile", &Kernel::tile);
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
  py::class_<Tile>(module, "_Int8Tile", py::module_local())
      .def_readonly("generation", &Tile::generation)
      .def_readonly("splits", &Tile::splits)
      .def_readonly("depth", &Tile::depth)
      .def_property_readonly("general",
                             [](const Tile& tile) { return tile.has(int8::cuda::kGeneral); })
      .def_property_readonly("pixels", &Tile::pixels)
      .def_property_readonly("columns", &Tile::columns);
  py::class_<Candidate>(module, "_Int8Candidate", py::module_local())
      .def_readonly("tile", &Candidate::tile)
      .def_readonly("terms", &Candidate::terms)
      .def_readonly("plan", &Candidate::plan);
  module.def("_int8_tiles", [] { return int8::cuda::kTiles; });
  module.def("_int8_take_timings", &int8::cuda::take_timings);
  module.def("_int8_candidates", &square_candidates);
  module.def("_int8_best_generation", &int8::cuda::best_generation);
  module.def("_int8_force", &int8::cuda::force);
  module.def("_int8_last_kernel", &int8::cuda::last_kernel);
}

}  // namespace highway_ext
