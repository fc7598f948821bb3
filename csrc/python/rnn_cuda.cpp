#include "python/bindings.h"
#include "rnn/cuda/paths.h"
#include "rnn/executor.h"

namespace highway_ext {
namespace {

namespace py = pybind11;
using rnn::cuda::Pass;
using rnn::cuda::Path;
using rnn::cuda::Plan;

std::optional<Plan> plan(std::optional<Path> path, Pass pass, const Device& device, Dtype dtype,
                         int hidden, int batch, int steps, const std::string& cell, bool tf32) {
  rnn::Layer layer{};
  layer.dtype = dtype;
  layer.cell = rnn::cell_named(cell).value();
  layer.steps = steps;
  layer.batch = batch;
  layer.features = layer.hidden = hidden;
  return path ? rnn::cuda::plan_path(*path, pass, layer, device, tf32)
              : rnn::cuda::plan_fastest(pass, layer, device, tf32);
}

}  // namespace

void bind_rnn_paths(py::module_& module) {
  py::enum_<Pass>(module, "_LstmPass", py::module_local())
      .value("forward", Pass::kForward)
      .value("backward", Pass::kBackward);
  py::enum_<Path>(module, "_LstmPath", py::module_local())
      .value("cluster", Path::kCluster)
      .value("grid", Path::kGrid)
      .value("bulk", Path::kBulk)
      .value("stepwise", Path::kStepwise)
      .value("direct", Path::kDirect);
  py::class_<Plan>(module, "_LstmPlan", py::module_local())
      .def_readonly("path", &Plan::path)
      .def_readonly("replicas", &Plan::replicas)
      .def_readonly("blocks", &Plan::blocks)
      .def_readonly("tiles", &Plan::tiles)
      .def_readonly("rounds", &Plan::rounds)
      .def_readonly("mma_warps", &Plan::mma_warps)
      .def_readonly("groups", &Plan::groups)
      .def_readonly("height", &Plan::height)
      .def_readonly("slices", &Plan::slices)
      .def_property_readonly("shared_bytes", &Plan::shared_bytes);
  module.def("_lstm_plan", &plan);
  module.def("_lstm_allows_tf32", &rnn::on_gpu::allows_tf32);
  module.def("_lstm_force_path", &rnn::cuda::force_path);
  module.def("_lstm_force_in_turn", &rnn::cuda::force_in_turn);
  module.def("_lstm_last_path", &rnn::cuda::last_path);
}

}  // namespace highway_ext
