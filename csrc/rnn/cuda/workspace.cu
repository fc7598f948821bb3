// Fills a persistent kernel's workspace: it zeroes the counters, and packs the weights as
// fragments.
//
// Packing in a kernel of its own lets the persistent kernels load whole aligned fragments, for any
// hidden size and for either pass.
#include "common/cuda/launch.cuh"
#include "rnn/cuda/units.cuh"
#include "rnn/cuda/weights.cuh"

namespace highway_ext::rnn::cuda {
namespace {

constexpr int kThreads = 256;

template <typename T>
__device__ T reordered_weight(const Layer& layer, int gate_row, int column) {
  const int gates = gate_count(layer.highway), run = gate_row / kGroupUnits;
  const int gate = run % gates, unit = run / gates * kGroupUnits + gate_row % kGroupUnits;
  if (unit >= layer.hidden || column >= layer.hidden) return T{};
  return static_cast<const T*>(
      layer.weight_hh)[(gate * layer.hidden + unit) * layer.hidden + column];
}

// Returns the row (x) and the column (y) in a fragment of the `i`-th element of a lane's uint4.
//
// For mma.sync, a uint4 covers two adjacent matrix rows (the mma's rows g and g + 8), and the same
// 8 bytes of the slice that the lane takes of an operand. For wgmma, it is half of one row, and the
// rows are in the order that gives a thread the sums of four adjacent units.
template <typename T>
__device__ int2 place_in_fragment(Path path, int lane, int i) {
  constexpr int kPerWord = 4 / sizeof(T);
  if (path == Path::kBulk) {
    const int column = lane % kGroupUnits;
    return {column % 8 / 2 * 4 + column / 8 * 2 + column % 2,
            lane / kGroupUnits * 4 * kPerWord + i};
  }
  const int word = i / kPerWord;
  return {lane / 4 * 2 + word % 2, (lane % 4 * 2 + word / 2) * kPerWord + i % kPerWord};
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    fill_workspace(Pass pass, Path path, Layer layer, Workspace workspace) {
#if HIGHWAY_HAS_AMPERE
  constexpr int kPerLane = sizeof(uint4) / sizeof(T), kPerSlice = kSliceBytes / sizeof(T);
  const int thread = blockIdx.x * kThreads + threadIdx.x;
  for (size_t at = thread * kCounterBytes; at < workspace.counter_bytes;
       at += gridDim.x * kThreads * kCounterBytes) {
    *reinterpret_cast<uint32_t*>(workspace.counters + at) = 0;
  }

  const FragmentShape shape = fragment_shape(pass, layer);
  const int fragment = thread / kWarpSize, lane = lane_index();
  if (fragment >= shape.height * shape.slices) return;
  Vector<T, kPerLane> values;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int2 place = place_in_fragment<T>(path, lane, i);
    const int row = fragment / shape.slices * kGroupUnits + place.x;
    const int column = fragment % shape.slices * kPerSlice + place.y;
    values[i] = ptx::cvt_rna_tf32(pass == Pass::kForward ? reordered_weight<T>(layer, row, column)
                                                         : reordered_weight<T>(layer, column, row));
  }
  reinterpret_cast<decltype(values)*>(workspace.fragments)[thread] = values;
#endif
}

// The count is the same for both passes.
size_t fragment_count(const Layer& layer) {
  const FragmentShape shape = fragment_shape(Pass::kForward, layer);
  return static_cast<size_t>(shape.height) * shape.slices;
}

// Each slot has two buffers.
size_t buffer_count(const Plan& plan, const ExchangePlan& exchange) {
  return size_t{2} * plan.replicas * plan.tiles * exchange.count;
}

size_t exchange_bytes(const Plan& plan) {
  return buffer_count(plan, plan.operand_exchange) * plan.operand_exchange.bytes +
         buffer_count(plan, plan.partial_exchange) * plan.partial_exchange.bytes;
}

size_t counter_bytes(const Plan& plan) {
  return (buffer_count(plan, plan.operand_exchange) + buffer_count(plan, plan.partial_exchange)) *
         kCounterBytes;
}

}  // namespace

size_t workspace_bytes(const Layer& layer, const Plan& plan) {
  return counter_bytes(plan) + fragment_count(layer) * kFragmentBytes + exchange_bytes(plan);
}

Workspace prepare_workspace(Pass pass, const Layer& layer, const Plan& plan, void* memory,
                            cudaStream_t stream) {
  Workspace workspace{static_cast<std::byte*>(memory), nullptr, nullptr, counter_bytes(plan)};
  workspace.fragments = workspace.counters + workspace.counter_bytes;
  workspace.exchange = workspace.fragments + fragment_count(layer) * kFragmentBytes;
  // The bulk path's last stage may have slices that no block writes, and its flags must start at 0.
  if (plan.path == Path::kBulk) {
    check_cuda(cudaMemsetAsync(workspace.exchange, 0, exchange_bytes(plan), stream),
               "clearing a workspace");
  }
  dispatch_tensor_core_cell(layer, [&](auto element, auto) {
    Launch(ceil_div(fragment_count(layer) * kWarpSize, kThreads), kThreads, stream)
        .run(fill_workspace<decltype(element)>, pass, plan.path, layer, workspace);
  });
  return workspace;
}

}  // namespace highway_ext::rnn::cuda
