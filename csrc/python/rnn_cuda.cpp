#include "common/cuda/turing.h"
#include "python/bindings.h"
#include "rnn/cuda/choice.h"
#include "rnn/cuda/paths.h"
#include "rnn/executor.h"

namespace highway_ext {
namespace {

namespace py = pybind11;
using rnn::cuda::Pass;
using rnn::cuda::Path;
using rnn::cuda::Plan;
using rnn::cuda::TiledProduct;

// A plan, with the work in one of its steps.
struct PlanWithTerms : Plan {
  rnn::cuda::Terms terms;
};

std::vector<PlanWithTerms> plans(std::optional<Path> path, Pass pass, const Device& device,
                                 bool has_mma, Dtype dtype, int hidden, int batch, int steps,
                                 const std::string& cell, bool both_ways, int proj_size) {
  rnn::Layer layer{};
  layer.dtype = dtype;
  layer.cell = rnn::cell_named(cell).value();
  layer.steps = steps;
  layer.batch = batch;
  layer.features = layer.hidden = hidden;
  layer.proj_size = proj_size;
  const rnn::cuda::Target target{device, has_mma, rnn::on_gpu::allows_tf32(), both_ways};
  std::vector<PlanWithTerms> found;
  for (const Plan& plan : path ? rnn::cuda::ranked_plans_on(*path, pass, layer, target)
                               : rnn::cuda::candidate_plans(pass, layer, target)) {
    found.push_back({plan, rnn::cuda::terms_of(plan, pass, layer, device)});
  }
  return found;
}

}  // namespace

void bind_rnn_paths(py::module_& module) {
  py::enum_<Pass>(module, "_LstmPass", py::module_local())
      .value("forward", Pass::kForward)
      .value("backward", Pass::kBackward);
  py::enum_<Path>(module, "_LstmPath", py::module_local())
      .value("row", Path::kRow)
      .value("block", Path::kBlock)
      .value("cluster", Path::kCluster)
      .value("grid", Path::kGrid)
      .value("bulk", Path::kBulk)
      .value("tiled", Path::kTiled)
      .value("stepwise", Path::kStepwise)
      .value("direct", Path::kDirect);
  py::class_<TiledProduct>(module, "_LstmTiledProduct", py::module_local())
      .def_readonly("units", &TiledProduct::units)
      .def_readonly("column_tiles", &TiledProduct::column_tiles)
      .def_readonly("panels", &TiledProduct::panels)
      .def_readonly("splits", &TiledProduct::splits);
  py::class_<PlanWithTerms>(module, "_LstmPlan", py::module_local())
      .def_readonly("path", &Plan::path)
      .def_readonly("replicas", &Plan::replicas)
      .def_readonly("blocks", &Plan::blocks)
      .def_readonly("tiles", &Plan::tiles)
      .def_readonly("rounds", &Plan::rounds)
      .def_readonly("mma_warps", &Plan::mma_warps)
      .def_readonly("groups", &Plan::groups)
      .def_readonly("height", &Plan::height)
      .def_readonly("slices", &Plan::slices)
      .def_readonly("is_split", &Plan::is_split)
      .def_readonly("rows", &Plan::rows)
      .def_readonly("stages", &Plan::stages)
      .def_property_readonly("products",
                             [](const PlanWithTerms& plan) {
                               return std::array{plan.products[0], plan.products[1]};
                             })
      .def_readonly("cut", &Plan::cut)
      .def_property_readonly("is_counted", &Plan::is_counted)
      .def_readonly("terms", &PlanWithTerms::terms)
      .def_property_readonly("shared_bytes", &Plan::shared_bytes);
  module.def("_lstm_plans", &plans);
  module.def("_has_turing_tensor_cores", &has_turing_tensor_cores);
  module.def("_lstm_force_path", &rnn::cuda::force_path);
  module.def("_lstm_force_in_turn", &rnn::cuda::force_in_turn);
  module.def("_lstm_last_path", &rnn::cuda::last_path);
}

}  // namespace highway_ext
