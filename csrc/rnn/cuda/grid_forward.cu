// Forward recurrence for layers whose recurrent weights need more blocks than a cluster has.
//
// A block holds every gate of its 16 units, and its multipliers split the sum over h between them.
// Their partials stay in the block. A tile's cell warp posts its share of the new h to the team's
// one mailbox for that tile, collects the whole of h from it, and hands that to the multipliers.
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

  for (int beat = 0; beat < plan.rounds * layer.steps; ++beat) {
    for (int index = 0; index < plan.tiles; ++index) {
      const GridTile tile(plan, index);
      tile.barriers().operand_ready[0].wait(beat);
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

template <typename T, bool kHighway>
__device__ void run_cells(const ForwardArgs& args, const Plan& plan, const Workspace& workspace,
                          int index) {
  using Cells = ForwardCells<T, kHighway, kGridCellUnits>;
  const Seat<T, kGridCellUnits> seat(lane_index());
  const Cells cells(args, blockIdx.x * kGroupUnits + seat.unit);
  const GridTile tile(plan, index);
  const auto mail = Mailboxes::for_operands(plan, workspace);
  const auto publish = [&](int beat, const typename Cells::Stored& h) {
    const int buffer = mail.buffer_of(index, 0, beat);
    seat.write_operand(mail.contents(buffer), blockIdx.x, h);
    mail.post(buffer, lane_index() == 0);
  };

  typename Cells::Inputs inputs{};
  for (int round = 0, beat = 0; round < plan.rounds; ++round) {
    const int row = plan.first_row(round, blockIdx.y, index) + seat.row;
    auto carried = cells.start(row);
    publish(beat, carried.operand);
    for (int number = 0; number < args.layer.steps; ++number, ++beat) {
      mail.collect(mail.buffer_of(index, 0, beat), beat, tile.operand());
      tile.barriers().operand_ready[0].arrive();
      cells.prefetch(carried.track, number + kPrefetchSteps);
      cells.load(carried.track, number, inputs);
      auto step = cells.add_bias(inputs);

      tile.barriers().multiplied.wait(beat);
      seat.template add_partials<Cells::kGates, kForwardPartialsAtOnce>(
          step.z, tile.partials(), plan.partials, Cells::kGates);
      cells.advance(step, carried);
      if (number + 1 < args.layer.steps) publish(beat + 1, carried.operand);
      cells.store(row, number, step, carried);
    }
  }
}

template <typename T, bool kHighway, bool kMovesRegisters>
__global__ void __launch_bounds__(kBlockThreads, 1)
    lstm_grid_forward(ForwardArgs args, Plan plan, Workspace workspace) {
#if HIGHWAY_HAS_AMPERE
  if constexpr (HIGHWAY_HAS_HOPPER || !kMovesRegisters) {
    run_grid_roles<kMovesRegisters>(
        plan,
        [&](int warp) {
          multiply<T, gate_count(kHighway), kMovesRegisters>(args.layer, plan, workspace, warp);
        },
        [&](int tile) { run_cells<T, kHighway>(args, plan, workspace, tile); });
  }
#endif
}

}  // namespace

void grid_forward(const ForwardArgs& args, const Plan& plan, const Workspace& workspace,
                  cudaStream_t stream) {
  dispatch_tensor_core_cell(args.layer, [&](auto element, auto highway) {
    using T = decltype(element);
    Launch(dim3(plan.blocks, plan.teams), kBlockThreads, stream)
        .with_shared(plan.shared_bytes())
        .cooperatively()
        .run(plan.moves_registers ? lstm_grid_forward<T, highway(), true>
                                  : lstm_grid_forward<T, highway(), false>,
             args, plan, workspace);
  });
}

}  // namespace highway_ext::rnn::cuda
