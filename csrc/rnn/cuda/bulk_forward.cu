// Forward recurrence for large batches.
//
// A warpgroup holds every gate of its 16 units and sums over the whole of h, so there are no
// partials. It writes its share of the new h to the tile's one exchange slot.
#include "rnn/cuda/bulk.cuh"
#include "rnn/cuda/forward_cells.cuh"

namespace highway_ext::rnn::cuda {
namespace {

using bulk::kRows;
using bulk::kUnits;

template <typename T, typename Cell>
__device__ void run_consumer(const ForwardArgs& args, const Plan& plan, const Workspace& workspace,
                             int warp) {
  using ThreadCells = ForwardCells<T, Cell, kUnits>;
  using Warpgroup = bulk::Warpgroup<T, ThreadCells::kGates>;
  Warpgroup warpgroup(plan, warp);
  const int group = blockIdx.x * plan.groups + warpgroup.group;
  const ThreadCells cells(args, group * kGroupUnits + warpgroup.unit());
  const auto exchange = Exchange::for_operands(plan, workspace);

  const bool prefetches[]{warpgroup.prefetches_row(0, group), warpgroup.prefetches_row(1, group)};
  typename ThreadCells::State state[kRows];
  typename ThreadCells::Inputs inputs[kRows]{};
  typename Warpgroup::Sums sums{};
  const auto publish = [&](int steps_done) {
    const int buffer = exchange.buffer_of(warpgroup.tile, 0, steps_done);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      warpgroup.write_operand(exchange.contents(buffer), group, i, state[i].operand);
    }
    exchange.signal(buffer, lane_index() == 0);
  };

  for (int round = 0, steps_done = 0; round < plan.rounds; ++round) {
    const int first_row = plan.first_row(round, blockIdx.y, warpgroup.tile);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      state[i] = cells.start(first_row + warpgroup.row(i));
      cells.load(state[i].sequence, 0, inputs[i]);
    }
    publish(steps_done);
    for (int step = 0; step < args.layer.steps; ++step, ++steps_done) {
      typename ThreadCells::Activations activations[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        activations[i] = cells.add_bias(inputs[i]);
        cells.load(state[i].sequence, step + 1, inputs[i]);
        if (prefetches[i]) cells.prefetch_whole(state[i].sequence, step + 2);
      }
      warpgroup.multiply(sums);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
#pragma unroll
        for (int at = 0; at < ThreadCells::kGates * kUnits; ++at) {
          activations[i].z[at / kUnits][at % kUnits] +=
              sums[bulk::sum_index(at / kUnits, i, at % kUnits)];
        }
        cells.advance(activations[i], state[i]);
      }
      if (step + 1 < args.layer.steps) publish(steps_done + 1);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        cells.store(first_row + warpgroup.row(i), step, activations[i], state[i]);
      }
    }
  }
}

template <typename T, typename Cell>
__global__ void __launch_bounds__(bulk::kThreads, 1)
    rnn_bulk_forward(ForwardArgs args, Plan plan, Workspace workspace) {
#if HIGHWAY_HAS_HOPPER
  constexpr int kGates = Cell::shape().gates;
  bulk::set_up<kGates>(plan, workspace, fragment_shape(Pass::kForward, args.layer),
                       [&](int group, int gate, int slice) {
                         return make_int2((blockIdx.x * plan.groups + group) * kGates + gate,
                                          slice);
                       });
  bulk::run_roles(args.layer, plan, workspace, /*slot=*/0,
                  [&](int warp) { run_consumer<T, Cell>(args, plan, workspace, warp); });
#endif
}

}  // namespace

void bulk_forward(const ForwardArgs& args, const Plan& plan, const Workspace& workspace,
                  cudaStream_t stream) {
  dispatch_persistent_cell(args.layer, [&](auto element, auto cell) {
    bulk::launch(rnn_bulk_forward<decltype(element), decltype(cell)>, plan, stream, args, plan,
                 workspace);
  });
}

}  // namespace highway_ext::rnn::cuda
