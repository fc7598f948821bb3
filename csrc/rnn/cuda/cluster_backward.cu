// Backward recurrence for layers whose recurrent weights fit in one cluster.
//
// A block holds the same weights as in the forward pass, transposed. So its operand, the gate
// gradients of its own 32 units, never leaves it: that would be five times the traffic of h. Its
// multipliers make a partial for every group in the layer instead, and send each from their
// registers to the block that owns the group, where it counts towards `partials_ready`.
//
// `multiplied` protects the operand. A peer can be only one step ahead, because its next step needs
// our partials, so two sets of those are enough.
#include "common/cuda/launch.cuh"
#include "rnn/cuda/backward_cells.cuh"
#include "rnn/cuda/cluster.cuh"
#include "rnn/cuda/weights.cuh"

namespace highway_ext::rnn::cuda {
namespace {

using BackwardTile = Tile</*kOperands=*/1, /*kPartialSets=*/2>;

template <typename T, int kGates, int kHeight>
__device__ void multiply(const Layer& layer, const Plan& plan, const Workspace& workspace,
                         int warp) {
  constexpr int kSlices = kClusterBlockGroups * kGates * slices_per_group(sizeof(T));
  const Weights<T, kHeight, resident_fragments(true)> weights(
      workspace, fragment_shape(Pass::kBackward, layer), warp * kHeight, blockIdx.x * kSlices,
      kSlices, warp);
  const int partial_offset =
      blockIdx.x * kClusterBlockGroups * kPartialBytes + partial_offset_of_lane();

  for (Turn turn; turn.beat < layer.steps; turn = turn.next(plan)) {
    const BackwardTile tile(plan, turn.tile);
    tile.barriers().operand_ready[0].wait(turn.beat);
    float4 sums[kHeight];
    weights.multiply(tile.operand(), sums);
#pragma unroll
    for (int level = 0; level < kHeight; ++level) {
      const unsigned group = warp * kHeight + level, owner = group / kClusterBlockGroups;
      ptx::store_to_peer(owner, plan.blocks,
                         tile.partials(turn.buffer()) + partial_offset +
                             group % kClusterBlockGroups * kPartialBytes,
                         as_partial(sums[level]), tile.barriers().partials_ready[turn.buffer()]);
    }
    tile.barriers().multiplied.arrive();
  }
}

template <typename T, bool kHighway>
__device__ void run_cells(const BackwardArgs& args, const Plan& plan, float* bias_terms,
                          int thread) {
  using Cells = BackwardCells<T, kHighway, kClusterCellUnits>;
  using Carried = typename Cells::Carried;
  const Seat<T, kClusterCellUnits> seat(thread);
  Cells cells(args, (blockIdx.x * kClusterBlockGroups + seat.group) * kGroupUnits + seat.unit);
  const int first_row = plan.first_row(0, blockIdx.y, 0) + seat.row;
  const auto row_of = [&](int tile) { return first_row + tile * kTileRows; };
  const auto step_of = [&](Turn turn) { return args.layer.steps - 1 - turn.beat; };
  typename Cells::Inputs inputs{};
  const auto load = [&](Turn turn) {
    const Track track = BackwardTile(plan, turn.tile).carried<Carried>(thread).track;
    cells.prefetch(track, step_of(turn) - kPrefetchSteps);
    cells.load(track, step_of(turn), inputs);
  };
  // What the multipliers made of this tile's operand in the beat before.
  const auto collect = [&](Turn turn) {
    typename Cells::Values sums{};
    if (turn.beat == 0) return sums;
    const Turn before{turn.beat - 1, turn.tile};
    const BackwardTile tile(plan, turn.tile);
    tile.barriers().multiplied.wait(before.beat);
    tile.barriers().partials_ready[before.buffer()].wait(before.phase());
    seat.template add_partials<1, kBackwardPartialsAtOnce>(
        &sums, tile.partials(before.buffer()) + seat.group * kPartialBytes, plan.partials,
        kClusterBlockGroups);
    return sums;
  };

  for (int index = 0; index < plan.tiles; ++index) {
    BackwardTile(plan, index).carried<Carried>(thread) = cells.start(row_of(index));
  }

  Turn turn;
  load(turn);
  for (; turn.beat < args.layer.steps; turn = turn.next(plan)) {
    const BackwardTile tile(plan, turn.tile);
    Carried carried = tile.carried<Carried>(thread);
    const auto step = cells.differentiate(inputs);
    load(turn.next(plan));

    const auto gradients = cells.retreat(step_of(turn), step, collect(turn), carried);
#pragma unroll
    for (int gate = 0; gate < Cells::kGates; ++gate) {
      seat.write_operand(tile.operand(), seat.group * Cells::kGates + gate, gradients.z[gate]);
    }
    tile.barriers().operand_ready[0].arrive();
    if (thread == 0) {
      tile.barriers().partials_ready[turn.buffer()].arrive_expecting(
          plan.blocks * kClusterBlockGroups * kPartialBytes);
    }

    tile.carried<Carried>(thread) = carried;
    cells.store(row_of(turn.tile), carried.track, step_of(turn), gradients);
  }

  for (; turn.tile < plan.tiles; ++turn.tile) {
    cells.finish(row_of(turn.tile), collect(turn),
                 BackwardTile(plan, turn.tile).carried<Carried>(thread));
  }
  cells.store_bias_terms(bias_terms, blockIdx.y * kTileRows + seat.row);
}

template <typename T, bool kHighway>
__global__ void __launch_bounds__(kBlockThreads, 1)
    lstm_cluster_backward(BackwardArgs args, Plan plan, Workspace workspace, float* bias_terms) {
#if HIGHWAY_HAS_HOPPER
  constexpr int kGates = gate_count(kHighway);
  BackwardTile::init_all(plan, kCellWarps);
  run_cluster_roles(
      plan,
      [&](int warp) {
        if (plan.height == 2) multiply<T, kGates, 2>(args.layer, plan, workspace, warp);
        if (plan.height == 3) multiply<T, kGates, 3>(args.layer, plan, workspace, warp);
        if (plan.height == 4) multiply<T, kGates, 4>(args.layer, plan, workspace, warp);
      },
      [&](int thread) { run_cells<T, kHighway>(args, plan, bias_terms, thread); });
#endif
}

}  // namespace

void cluster_backward(const BackwardArgs& args, const Plan& plan, const Workspace& workspace,
                      float* bias_terms, cudaStream_t stream) {
  dispatch_tensor_core_cell(args.layer, [&](auto element, auto highway) {
    Launch(dim3(plan.blocks, plan.teams), kBlockThreads, stream)
        .with_shared(plan.shared_bytes())
        .in_clusters_of(plan.blocks)
        .run(lstm_cluster_backward<decltype(element), highway()>, args, plan, workspace,
             bias_terms);
  });
}

}  // namespace highway_ext::rnn::cuda
