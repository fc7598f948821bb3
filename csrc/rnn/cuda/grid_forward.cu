// Forward recurrence for layers whose recurrent weights need more blocks than a cluster has.
//
// A block holds every gate of its 16 units, and its MMA warps split the sum over h between them.
// Their partials stay in the block. A tile's cell warp writes its share of the new h to the
// replica's one exchange slot for that tile. It then reads the whole of h back for the MMA warps.
#include "common/cuda/launch.cuh"
#include "rnn/cuda/forward_cells.cuh"
#include "rnn/cuda/grid.cuh"
#include "rnn/cuda/weights.cuh"

namespace highway_ext::rnn::cuda {
namespace {

template <typename T, int kGates, bool kMovesRegisters>
__device__ void multiply(const Layer& layer, const Plan& plan, const Workspace& workspace,
                         int warp) {
  const Weights<T, kGates, resident_fragments(kMovesRegisters)> weights(
      workspace, fragment_shape(Pass::kForward, layer), blockIdx.x * kGates, warp * plan.slices,
      plan.slices, warp);
  const int operand_offset = warp * plan.slices * kOperandSliceBytes;
  const int partial_offset = warp * kGates * kPartialBytes + partial_offset_of_lane();

  for (int steps_done = 0; steps_done < plan.rounds * layer.steps; ++steps_done) {
    for (int index = 0; index < plan.tiles; ++index) {
      const GridTile tile(plan, index);
      tile.barriers().operand_ready[0].wait(steps_done);
      float4 sums[kGates];
      weights.multiply(tile.operand() + operand_offset, sums);
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate) {
        *reinterpret_cast<uint4*>(tile.partials() + partial_offset + gate * kPartialBytes) =
            as_partial(sums[gate]);
      }
      tile.barriers().multiplied.arrive();
    }
  }
}

template <typename T, typename Cell>
__device__ void run_cells(const ForwardArgs& args, const Plan& plan, const Workspace& workspace,
                          int index) {
  using ThreadCells = ForwardCells<T, Cell, kGridCellUnits>;
  const CellCoords<T, kGridCellUnits> coords(lane_index());
  const ThreadCells cells(args, blockIdx.x * kGroupUnits + coords.unit);
  const GridTile tile(plan, index);
  const auto exchange = Exchange::for_operands(plan, workspace);
  const auto publish = [&](int steps_done, const typename ThreadCells::Stored& h) {
    const int buffer = exchange.buffer_of(index, 0, steps_done);
    coords.write_operand(exchange.contents(buffer), blockIdx.x, h);
    exchange.signal(buffer, lane_index() == 0);
  };

  typename ThreadCells::Inputs inputs{};
  for (int round = 0, steps_done = 0; round < plan.rounds; ++round) {
    const int row = plan.first_row(round, blockIdx.y, index) + coords.row;
    auto state = cells.start(row);
    publish(steps_done, state.operand);
    for (int step = 0; step < args.layer.steps; ++step, ++steps_done) {
      exchange.receive(exchange.buffer_of(index, 0, steps_done), steps_done, tile.operand());
      tile.barriers().operand_ready[0].arrive();
      cells.prefetch(state.sequence, step + kPrefetchSteps);
      cells.load(state.sequence, step, inputs);
      auto activations = cells.add_bias(inputs);

      tile.barriers().multiplied.wait(steps_done);
      coords.template add_partials<ThreadCells::kGates, kForwardPartialsAtOnce>(
          activations.z, tile.partials(), plan.partials, ThreadCells::kGates);
      cells.advance(activations, state);
      if (step + 1 < args.layer.steps) publish(steps_done + 1, state.operand);
      cells.store(row, step, activations, state);
    }
  }
}

template <typename T, typename Cell, bool kMovesRegisters>
__global__ void __launch_bounds__(kBlockThreads, 1)
    rnn_grid_forward(ForwardArgs args, Plan plan, Workspace workspace) {
#if HIGHWAY_HAS_AMPERE
  if constexpr (HIGHWAY_HAS_HOPPER || !kMovesRegisters) {
    run_grid_roles<kMovesRegisters>(
        plan,
        [&](int warp) {
          multiply<T, Cell::shape().gates, kMovesRegisters>(args.layer, plan, workspace, warp);
        },
        [&](int tile) { run_cells<T, Cell>(args, plan, workspace, tile); });
  }
#endif
}

}  // namespace

void grid_forward(const ForwardArgs& args, const Plan& plan, const Workspace& workspace,
                  cudaStream_t stream) {
  dispatch_tensor_core_cell(args.layer, [&](auto element, auto cell) {
    using T = decltype(element);
    Launch(dim3(plan.blocks, plan.replicas), kBlockThreads, stream)
        .with_shared(plan.shared_bytes())
        .cooperatively()
        .run(plan.moves_registers ? rnn_grid_forward<T, decltype(cell), true>
                                  : rnn_grid_forward<T, decltype(cell), false>,
             args, plan, workspace);
  });
}

}  // namespace highway_ext::rnn::cuda
