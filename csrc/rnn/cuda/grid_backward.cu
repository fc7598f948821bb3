// Backward recurrence for layers whose recurrent weights need more blocks than a cluster has.
//
// Sending every gate gradient to every block, or a partial from every block to every other, would
// swamp L2. So the transposed weights are cut both ways. A *band* of a few blocks pools its gate
// gradients in a mailbox, and its blocks divide the layer's groups between them, each making
// partials for its *column* of groups. The block that owns a group gets one partial from each band.
//
// The multipliers write their partials to the mailboxes, but leave the posting to the tile's cell
// warp, once `multiplied` tells it to: the fence takes as long as a tile's product.
#include "common/cuda/launch.cuh"
#include "rnn/cuda/backward_cells.cuh"
#include "rnn/cuda/grid.cuh"
#include "rnn/cuda/weights.cuh"

namespace highway_ext::rnn::cuda {
namespace {

__device__ int band_of_block(const Plan& plan) { return blockIdx.x / plan.operand_mail.senders; }
__device__ int column_of_block(const Plan& plan) { return blockIdx.x % plan.operand_mail.senders; }

template <typename T>
__device__ void multiply(const Layer& layer, const Plan& plan, const Workspace& workspace,
                         int warp) {
  constexpr int kHeight = kGridBackwardHeight;
  const int band = band_of_block(plan), column_groups = plan.operand_mail.count;
  const int first_group = column_of_block(plan) * column_groups + warp * kHeight;
  const int groups = min(kHeight, column_groups - warp * kHeight);
  const Weights<T, kHeight, resident_fragments(false)> weights(
      workspace, fragment_shape(Pass::kBackward, layer), first_group, band * plan.slices,
      plan.slices, warp);
  const auto mail = Mailboxes::for_partials(plan, workspace);
  const int partial_offset = band * kPartialBytes + partial_offset_of_lane();

  for (int beat = 0; beat < plan.rounds * layer.steps; ++beat) {
    for (int index = 0; index < plan.tiles; ++index) {
      const GridTile tile(plan, index);
      tile.barriers().operand_ready[0].wait(beat);
      float4 sums[kHeight];
      weights.multiply(tile.operand(), sums);
#pragma unroll
      for (int level = 0; level < kHeight; ++level) {
        if (level >= groups) break;
        std::byte* contents = mail.contents(mail.buffer_of(index, first_group + level, beat));
        *reinterpret_cast<uint4*>(contents + partial_offset) = as_partial(sums[level]);
      }
      tile.barriers().multiplied.arrive();
    }
  }
}

template <typename T, bool kHighway>
__device__ void run_cells(const BackwardArgs& args, const Plan& plan, const Workspace& workspace,
                          float* bias_terms, int index) {
  using Cells = BackwardCells<T, kHighway, kGridCellUnits>;
  const Seat<T, kGridCellUnits> seat(lane_index());
  Cells cells(args, blockIdx.x * kGroupUnits + seat.unit);
  const GridTile tile(plan, index);
  const auto operand_mail = Mailboxes::for_operands(plan, workspace);
  const auto partial_mail = Mailboxes::for_partials(plan, workspace);
  const int band = band_of_block(plan), column = column_of_block(plan);
  const int column_groups = plan.operand_mail.count;

  typename Cells::Inputs inputs{};
  for (int round = 0, beat = 0; round < plan.rounds; ++round) {
    const int row = plan.first_row(round, blockIdx.y, index) + seat.row;
    auto carried = cells.start(row);
    cells.load(carried.track, args.layer.steps - 1, inputs);
    auto step = cells.differentiate(inputs);
    typename Cells::Values sums{};
    for (int number = args.layer.steps - 1; number >= 0; --number, ++beat) {
      const auto gradients = cells.retreat(number, step, sums, carried);
      const int buffer = operand_mail.buffer_of(index, band, beat);
#pragma unroll
      for (int gate = 0; gate < Cells::kGates; ++gate) {
        seat.write_operand(operand_mail.contents(buffer), column * Cells::kGates + gate,
                           gradients.z[gate]);
      }
      operand_mail.post(buffer, lane_index() == 0);
      operand_mail.collect(buffer, beat, tile.operand());
      tile.barriers().operand_ready[0].arrive();

      cells.store(row, carried.track, number, gradients);
      cells.prefetch(carried.track, number - 1 - kPrefetchSteps);
      cells.load(carried.track, number - 1, inputs);

      tile.barriers().multiplied.wait(beat);
      partial_mail.post(partial_mail.buffer_of(index, column * column_groups + lane_index(), beat),
                        lane_index() < column_groups);
      step = cells.differentiate(inputs);
      partial_mail.collect(partial_mail.buffer_of(index, blockIdx.x, beat), beat, tile.partials());
      sums = {};
      seat.template add_partials<1, kBackwardPartialsAtOnce>(&sums, tile.partials(), plan.partials,
                                                             1);
    }
    cells.finish(row, sums, carried);
  }
  cells.store_bias_terms(bias_terms, plan.first_row(0, blockIdx.y, index) + seat.row);
}

template <typename T, bool kHighway>
__global__ void __launch_bounds__(kBlockThreads, 1)
    lstm_grid_backward(BackwardArgs args, Plan plan, Workspace workspace, float* bias_terms) {
#if HIGHWAY_HAS_AMPERE
  run_grid_roles</*kMovesRegisters=*/false>(
      plan, [&](int warp) { multiply<T>(args.layer, plan, workspace, warp); },
      [&](int tile) { run_cells<T, kHighway>(args, plan, workspace, bias_terms, tile); });
#endif
}

}  // namespace

void grid_backward(const BackwardArgs& args, const Plan& plan, const Workspace& workspace,
                   float* bias_terms, cudaStream_t stream) {
  dispatch_tensor_core_cell(args.layer, [&](auto element, auto highway) {
    Launch(dim3(plan.blocks, plan.teams), kBlockThreads, stream)
        .with_shared(plan.shared_bytes())
        .cooperatively()
        .run(lstm_grid_backward<decltype(element), highway()>, args, plan, workspace, bias_terms);
  });
}

}  // namespace highway_ext::rnn::cuda
