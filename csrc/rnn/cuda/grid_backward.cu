// Backward recurrence for layers whose recurrent weights need more blocks than a cluster has.
//
// Sending every gate gradient to every block, or a partial from every block to every other, would
// swamp L2. So the transposed weights are cut along both dimensions. The few blocks of one *split*
// of the K dimension pool their gate gradients in an exchange slot. They divide the layer's groups
// between them, and each computes partials for its own *column* of groups. The block that owns a
// group receives one partial from each split.
//
// The MMA warps write their partials to the exchange, but do not signal them, because the fence
// takes as long as a tile's product. The tile's cell warp signals once `multiplied` has completed.
#include "common/cuda/launch.cuh"
#include "rnn/cuda/backward_cells.cuh"
#include "rnn/cuda/grid.cuh"
#include "rnn/cuda/weights.cuh"

namespace highway_ext::rnn::cuda {
namespace {

[[maybe_unused]] __device__ int split_of_block(const Plan& plan) {
  return blockIdx.x / plan.operand_exchange.senders;
}
[[maybe_unused]] __device__ int column_of_block(const Plan& plan) {
  return blockIdx.x % plan.operand_exchange.senders;
}

template <typename T>
__device__ void multiply(const Layer& layer, const Plan& plan, const Workspace& workspace,
                         int warp) {
  constexpr int kHeight = kGridBackwardHeight;
  const int split = split_of_block(plan), column_groups = plan.operand_exchange.count;
  const int first_group = column_of_block(plan) * column_groups + warp * kHeight;
  const int groups = min(kHeight, column_groups - warp * kHeight);
  const Weights<T, kHeight, resident_fragments(false)> weights(
      workspace, fragment_shape(Pass::kBackward, layer), first_group, split * plan.slices,
      plan.slices, warp);
  const auto exchange = Exchange::for_partials(plan, workspace);
  const int partial_offset = split * kPartialBytes + partial_offset_of_lane();

  for (int steps_done = 0; steps_done < plan.rounds * layer.steps; ++steps_done) {
    for (int index = 0; index < plan.tiles; ++index) {
      const GridTile tile(plan, index);
      tile.barriers().operand_ready[0].wait(steps_done);
      float4 sums[kHeight];
      weights.multiply(tile.operand(), sums);
#pragma unroll
      for (int fragment_row = 0; fragment_row < kHeight; ++fragment_row) {
        if (fragment_row >= groups) break;
        std::byte* contents =
            exchange.contents(exchange.buffer_of(index, first_group + fragment_row, steps_done));
        *reinterpret_cast<uint4*>(contents + partial_offset) = as_partial(sums[fragment_row]);
      }
      tile.barriers().multiplied.arrive();
    }
  }
}

template <typename T, typename Cell>
__device__ void run_cells(const BackwardArgs& args, const Plan& plan, const Workspace& workspace,
                          float* bias_terms, int index) {
  using ThreadCells = BackwardCells<T, Cell, kGridCellUnits>;
  const CellCoords<T, kGridCellUnits> coords(lane_index());
  ThreadCells cells(args, blockIdx.x * kGroupUnits + coords.unit);
  const GridTile tile(plan, index);
  const auto operand_exchange = Exchange::for_operands(plan, workspace);
  const auto partial_exchange = Exchange::for_partials(plan, workspace);
  const int split = split_of_block(plan), column = column_of_block(plan);
  const int column_groups = plan.operand_exchange.count;

  typename ThreadCells::Inputs inputs{};
  for (int round = 0, steps_done = 0; round < plan.rounds; ++round) {
    const int row = plan.first_row(round, blockIdx.y, index) + coords.row;
    auto state = cells.start(row);
    cells.load(state.sequence, args.layer.steps - 1, inputs);
    auto derivatives = cells.differentiate(inputs);
    typename ThreadCells::Values sums{};
    for (int step = args.layer.steps - 1; step >= 0; --step, ++steps_done) {
      const auto gradients = cells.backpropagate(step, derivatives, sums, state);
      const int buffer = operand_exchange.buffer_of(index, split, steps_done);
#pragma unroll
      for (int gate = 0; gate < ThreadCells::kGates; ++gate) {
        coords.write_operand(operand_exchange.contents(buffer), column * ThreadCells::kGates + gate,
                             gradients.z[gate]);
      }
      operand_exchange.signal(buffer, lane_index() == 0);
      operand_exchange.receive(buffer, steps_done, tile.operand());
      tile.barriers().operand_ready[0].arrive();

      cells.store(row, state.sequence, step, gradients);
      cells.prefetch(state.sequence, step - 1 - kPrefetchSteps);
      cells.load(state.sequence, step - 1, inputs);

      tile.barriers().multiplied.wait(steps_done);
      partial_exchange.signal(
          partial_exchange.buffer_of(index, column * column_groups + lane_index(), steps_done),
          lane_index() < column_groups);
      derivatives = cells.differentiate(inputs);
      partial_exchange.receive(partial_exchange.buffer_of(index, blockIdx.x, steps_done),
                               steps_done, tile.partials());
      sums = {};
      coords.template add_partials<1, kBackwardPartialsAtOnce>(&sums, tile.partials(),
                                                               plan.partials, 1);
    }
    cells.finish(row, sums, state);
  }
  cells.store_bias_terms(bias_terms, plan.first_row(0, blockIdx.y, index) + coords.row);
}

template <typename T, typename Cell>
__global__ void __launch_bounds__(kBlockThreads, 1)
    rnn_grid_backward(BackwardArgs args, Plan plan, Workspace workspace, float* bias_terms) {
#if HIGHWAY_HAS_AMPERE
  run_grid_roles</*kMovesRegisters=*/false>(
      plan, [&](int warp) { multiply<T>(args.layer, plan, workspace, warp); },
      [&](int tile) { run_cells<T, Cell>(args, plan, workspace, bias_terms, tile); });
#endif
}

}  // namespace

void grid_backward(const BackwardArgs& args, const Plan& plan, const Workspace& workspace,
                   float* bias_terms, cudaStream_t stream) {
  dispatch_tensor_core_cell(args.layer, [&](auto element, auto cell) {
    Launch(dim3(plan.blocks, plan.replicas), kBlockThreads, stream)
        .with_shared(plan.shared_bytes())
        .cooperatively()
        .run(rnn_grid_backward<decltype(element), decltype(cell)>, args, plan, workspace,
             bias_terms);
  });
}

}  // namespace highway_ext::rnn::cuda
