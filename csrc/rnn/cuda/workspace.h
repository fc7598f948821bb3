// The scratch memory of one launch of a persistent kernel.
#pragma once

#include <cstddef>
#include <vector>

#include "common/matrix.h"
#include "rnn/cuda/plan.h"

namespace highway_ext::rnn::cuda {

struct Workspace {
  std::byte* counters;
  std::byte* exchange;
  std::byte* packed;  // the recurrent weights, in the order that the kernel loads them
};

// The recurrent weights' size in fragments. weights.cuh has their order.
struct FragmentShape {
  int height;
  int slices;
};

HIGHWAY_INLINE FragmentShape fragment_shape(Pass pass, const Layer& layer) {
  const int groups = ceil_div(layer.hidden, kGroupUnits), gates = layer.cell.gates;
  const int slices = groups * slices_per_group(size_of(layer.dtype));
  return pass == Pass::kForward ? FragmentShape{groups * gates, slices}
                                : FragmentShape{groups, slices * gates};
}

// The job that fills a workspace: it packs the fragments, and zeroes the exchange. So
// the persistent kernels load whole aligned fragments, for any hidden size and for either pass.
struct Packing {
  const void* weight_hh;  // [gates * hidden, hidden]
  int64_t row_stride;
  int64_t column_stride;
  void* fragments;
  void* zeroed;
  uint32_t zeroed_vectors;  // of 16 bytes
  FragmentShape shape;
  int hidden;
  Dtype dtype;  // of weight_hh
  Pass pass;
  Path path;
  CellShape cell;
  bool is_split;
};

// The job that packs a weight for the tiled path, as [column_tiles, panels, columns] rows of a
// panel. Its *terms* lie along the K dimension. Its gates lie along that, or across the columns.
struct Tiling {
  const void* weight;
  void* tiles;
  int64_t gate_stride;
  int64_t unit_stride;
  int64_t term_stride;
  int all_units;
  int terms;  // of one gate
  int units;  // This and the next three are as in the TiledProduct.
  int columns;
  int column_tiles;
  int panels;
  uint8_t term_gates;
  Dtype dtype;  // of the weight
  CellShape cell;
};

struct WeightJobs {
  std::vector<Packing> packings;
  std::vector<Tiling> tilings;
};

struct RecurrentWeights {
  Matrix weight_hh;
  Matrix weight_hr;  // with null data unless there is a proj_size
};

// A workspace is two buffers: the exchange, which starts with its counters, and the packed weights.
int64_t exchange_bytes(const Plan& plan, const Layer& layer);
int64_t packed_bytes(const Plan& plan, const Layer& layer);
Workspace workspace_in(std::byte* exchange, std::byte* packed, const Plan& plan);
void add_weight_jobs(Pass pass, const Layer& layer, const Plan& plan,
                     const RecurrentWeights& weights, const Workspace& workspace, WeightJobs& jobs);

}  // namespace highway_ext::rnn::cuda
