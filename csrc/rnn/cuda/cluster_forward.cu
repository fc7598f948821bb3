// Forward recurrence for layers whose recurrent weights fit in one cluster.
//
// A block holds every gate of its 32 units, and its multipliers split the sum over h between them.
// Their partials stay in the block. The cell warps send the new h into the shared memory of every
// block in the cluster, where it counts towards `operand_ready`.
//
// Nothing else is needed to protect a buffer. A tile's next operand is complete only when this
// block's cell warps have read its partials, and a peer can be only one step ahead, because its
// next step needs our h.
#include "common/cuda/launch.cuh"
#include "rnn/cuda/cluster.cuh"
#include "rnn/cuda/forward_cells.cuh"
#include "rnn/cuda/weights.cuh"

namespace highway_ext::rnn::cuda {
namespace {

using ForwardTile = Tile</*kOperands=*/2, /*kPartialSets=*/1>;

template <typename T, int kGates>
__device__ void multiply(const Layer& layer, const Plan& plan, const Workspace& workspace,
                         int warp) {
  const int group = blockIdx.x * kClusterBlockGroups + warp % kClusterBlockGroups;
  const int first_slice = warp / kClusterBlockGroups * plan.slices;
  const Weights<T, kGates, resident_fragments(true)> weights(
      workspace, fragment_shape(Pass::kForward, layer), group * kGates, first_slice, plan.slices,
      warp);
  const int operand_offset = first_slice * kOperandSliceBytes;
  const int partial_offset = warp * kGates * kPartialBytes + partial_offset_of_lane();

  for (Turn turn; turn.beat < layer.steps; turn = turn.next(plan)) {
    const ForwardTile tile(plan, turn.tile);
    tile.barriers().operand_ready[turn.buffer()].wait(turn.phase());
    float4 sums[kGates];
    weights.multiply(tile.operand(turn.buffer()) + operand_offset, sums);
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) {
      *reinterpret_cast<uint4*>(tile.partials() + partial_offset + gate * kPartialBytes) =
          as_partial(sums[gate]);
    }
    tile.barriers().multiplied.arrive();
  }
}

// Sends a warp's share of h to every block. Neighbouring lanes pool their units into one 16-byte
// store, and then divide the peers between them.
template <typename T>
__device__ void publish(const Plan& plan, const ForwardTile& tile, int buffer,
                        const Seat<T, kClusterCellUnits>& seat,
                        const Packed<T, kClusterCellUnits>& h) {
  using Words = Vector<uint32_t, sizeof(h) / 4>;
  constexpr int kWords = sizeof(h) / 4, kPool = 4 / kWords;
  const auto rounded = seat.rounded(h);
  const Words own = reinterpret_cast<const Words&>(rounded);
  uint32_t pooled[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) pooled[i] = __shfl_sync(~0u, own[i % kWords], i / kWords, kPool);

  const int group = blockIdx.x * kClusterBlockGroups + seat.group;
  const std::byte* place = tile.operand(buffer) + (seat.operand_offset(group) & ~15);
  ptx::Barrier& ready = tile.barriers().operand_ready[buffer];
  ready.arrive_expecting(plan.blocks * sizeof(h));
#pragma unroll
  for (int base = 0; base < kMaxClusterBlocks; base += kPool) {
    ptx::store_to_peer(base + lane_index() % kPool, plan.blocks, place,
                       {pooled[0], pooled[1], pooled[2], pooled[3]}, ready);
  }
}

template <typename T, bool kHighway>
__device__ void run_cells(const ForwardArgs& args, const Plan& plan, int thread) {
  using Cells = ForwardCells<T, kHighway, kClusterCellUnits>;
  using Carried = typename Cells::Carried;
  const Seat<T, kClusterCellUnits> seat(thread);
  const Cells cells(args,
                    (blockIdx.x * kClusterBlockGroups + seat.group) * kGroupUnits + seat.unit);
  const int first_row = plan.first_row(0, blockIdx.y, 0) + seat.row;
  const auto row_of = [&](int tile) { return first_row + tile * kTileRows; };
  typename Cells::Inputs inputs{};
  const auto load = [&](Turn turn) {
    const Track track = ForwardTile(plan, turn.tile).carried<Carried>(thread).track;
    cells.prefetch(track, turn.beat + kPrefetchSteps);
    cells.load(track, turn.beat, inputs);
  };

  for (int index = 0; index < plan.tiles; ++index) {
    const ForwardTile tile(plan, index);
    const Carried carried = cells.start(row_of(index));
    tile.carried<Carried>(thread) = carried;
    publish(plan, tile, 0, seat, carried.operand);
  }

  load(Turn{});
  for (Turn turn; turn.beat < args.layer.steps; turn = turn.next(plan)) {
    const ForwardTile tile(plan, turn.tile);
    Carried carried = tile.carried<Carried>(thread);
    auto step = cells.add_bias(inputs);
    load(turn.next(plan));

    tile.barriers().multiplied.wait(turn.beat);
    seat.template add_partials<Cells::kGates, kForwardPartialsAtOnce>(
        step.z, tile.partials() + seat.group * Cells::kGates * kPartialBytes, plan.partials,
        kClusterBlockGroups * Cells::kGates);
    cells.advance(step, carried);
    if (turn.beat + 1 < args.layer.steps) {
      publish(plan, tile, turn.buffer() ^ 1, seat, carried.operand);
    }

    tile.carried<Carried>(thread) = carried;
    cells.store(row_of(turn.tile), turn.beat, step, carried);
  }
}

template <typename T, bool kHighway>
__global__ void __launch_bounds__(kBlockThreads, 1)
    lstm_cluster_forward(ForwardArgs args, Plan plan, Workspace workspace) {
#if HIGHWAY_HAS_HOPPER
  ForwardTile::init_all(plan, kCellWarps);
  run_cluster_roles(
      plan, [&](int warp) { multiply<T, gate_count(kHighway)>(args.layer, plan, workspace, warp); },
      [&](int thread) { run_cells<T, kHighway>(args, plan, thread); });
#endif
}

}  // namespace

void cluster_forward(const ForwardArgs& args, const Plan& plan, const Workspace& workspace,
                     cudaStream_t stream) {
  dispatch_tensor_core_cell(args.layer, [&](auto element, auto highway) {
    Launch(dim3(plan.blocks, plan.teams), kBlockThreads, stream)
        .with_shared(plan.shared_bytes())
        .in_clusters_of(plan.blocks)
        .run(lstm_cluster_forward<decltype(element), highway()>, args, plan, workspace);
  });
}

}  // namespace highway_ext::rnn::cuda
