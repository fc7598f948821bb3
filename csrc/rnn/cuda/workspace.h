// The scratch memory of one launch of a persistent kernel.
#pragma once

#include <cstddef>

#include "common/matrix.h"
#include "rnn/cuda/plan.h"

namespace highway_ext::rnn::cuda {

struct Workspace {
  std::byte* counters;
  std::byte* exchange;
  std::byte* fragments;  // the recurrent weights, in the order that the MMA warps load them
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
};

// A workspace is two buffers: the exchange, which starts with its counters, and the fragments.
int64_t exchange_bytes(const Plan& plan);
int64_t fragment_bytes(const Layer& layer);
Workspace workspace_in(std::byte* exchange, std::byte* fragments, const Plan& plan);
Packing packing_for(Pass pass, const Layer& layer, const Plan& plan, const Matrix& weight_hh,
                    const Workspace& workspace);

}  // namespace highway_ext::rnn::cuda
