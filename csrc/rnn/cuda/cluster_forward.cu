// Forward recurrence for layers whose recurrent weights fit in one cluster.
//
// A block holds every gate of its 32 units, and its MMA warps split the sum over h between them.
// Their partials stay in the block. The cell warps send the new h into the shared memory of every
// block in the cluster, where it counts towards `operand_ready`.
//
// No other barrier is needed. The partials are safe because a tile's next operand is complete only
// after this block's cell warps have read them. The two operand buffers are safe because a peer can
// be only one step ahead, since its next step needs our h.
#include "common/cuda/launch.cuh"
#include "rnn/cuda/cluster.cuh"
#include "rnn/cuda/forward_cells.cuh"
#include "rnn/cuda/split_weights.cuh"

namespace highway_ext::rnn::cuda {
namespace {

using ForwardTile = Tile</*kOperands=*/2, /*kPartialSets=*/1>;

template <typename T, int kGates>
__device__ void multiply(const Layer& layer, const Plan& plan, const Workspace& workspace,
                         int warp) {
  const int group = blockIdx.x * kClusterBlockGroups + warp % kClusterBlockGroups;
  const int first_slice = warp / kClusterBlockGroups * plan.slices;
  const WeightShare share{workspace,      fragment_shape(Pass::kForward, layer),
                          group * kGates, first_slice,
                          plan.slices,    warp};
  const int operand_offset = first_slice * kOperandSliceBytes;
  const int partial_offset = warp * kGates * kPartialBytes + partial_offset_of_lane();

  with_weights<T, kGates, kClusterResidentFragments>(plan, share, [&](const auto& weights) {
    weights.with_resident_count([&](auto count) {
      for (TileStep work; work.steps_done < layer.steps; work = work.next(plan)) {
        const ForwardTile tile(plan, work.tile);
        tile.barriers().operand_ready[work.buffer()].wait(work.phase());
        float4 sums[kGates];
        weights.multiply(count, tile.operand(work.buffer()) + operand_offset, sums);
#pragma unroll
        for (int gate = 0; gate < kGates; ++gate) {
          *reinterpret_cast<uint4*>(tile.partials() + partial_offset + gate * kPartialBytes) =
              as_partial(sums[gate]);
        }
        tile.barriers().multiplied.arrive();
      }
    });
  });
}

// Sends a warp's share of h to every block. Neighbouring lanes pool their units into one 16-byte
// store, and then divide the peers between them.
template <typename T>
__device__ void publish(const Plan& plan, const ForwardTile& tile, int buffer,
                        const CellCoords<T, kClusterCellUnits>& coords,
                        const Packed<T, kClusterCellUnits>& h) {
  using Words = Vector<uint32_t, sizeof(h) / 4>;
  constexpr int kWords = sizeof(h) / 4, kPool = 4 / kWords;
  const auto rounded = coords.rounded(h);
  const Words own = reinterpret_cast<const Words&>(rounded);
  uint32_t pooled[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) pooled[i] = __shfl_sync(~0u, own[i % kWords], i / kWords, kPool);

  const int group = blockIdx.x * kClusterBlockGroups + coords.group;
  const std::byte* place = tile.operand(buffer) + (coords.operand_offset(group) & ~15);
  ptx::Mbarrier& ready = tile.barriers().operand_ready[buffer];
  ready.arrive_expect_tx(plan.blocks * sizeof(h));
#pragma unroll
  for (int base = 0; base < kMaxClusterBlocks; base += kPool) {
    ptx::st_async(base + lane_index() % kPool, plan.blocks, place,
                  {pooled[0], pooled[1], pooled[2], pooled[3]}, ready);
  }
}

template <typename T, typename Cell>
__device__ void run_cells(const ForwardArgs& args, const Plan& plan, int thread) {
  using ThreadCells = ForwardCells<T, Cell, kClusterCellUnits>;
  using State = typename ThreadCells::State;
  const CellCoords<T, kClusterCellUnits> coords(plan, thread);
  const ThreadCells cells(
      args, (blockIdx.x * kClusterBlockGroups + coords.group) * kGroupUnits + coords.unit);
  const int first_row = plan.first_row(0, blockIdx.y, 0) + coords.row;
  const auto row_of = [&](int tile) { return first_row + tile * kTileRows; };
  typename ThreadCells::Inputs inputs{};
  const auto load = [&](TileStep work) {
    const Sequence sequence = ForwardTile(plan, work.tile).state<State>(thread).sequence;
    cells.prefetch(sequence, work.steps_done + kPrefetchSteps);
    cells.load(sequence, work.steps_done, inputs);
  };

  for (int index = 0; index < plan.tiles; ++index) {
    const ForwardTile tile(plan, index);
    const State state = cells.start(row_of(index));
    tile.state<State>(thread) = state;
    publish(plan, tile, 0, coords, state.operand);
  }

  load(TileStep{});
  for (TileStep work; work.steps_done < args.layer.steps; work = work.next(plan)) {
    const ForwardTile tile(plan, work.tile);
    State state = tile.state<State>(thread);
    auto activations = cells.add_bias(inputs);
    load(work.next(plan));

    tile.barriers().multiplied.wait(work.steps_done);
    coords.template add_partials<ThreadCells::kGates, kForwardPartialsAtOnce>(
        activations.z, tile.partials() + coords.group * ThreadCells::kGates * kPartialBytes,
        plan.partials, kClusterBlockGroups * ThreadCells::kGates);
    cells.advance(activations, state);
    if (work.steps_done + 1 < args.layer.steps) {
      publish(plan, tile, work.buffer() ^ 1, coords, state.operand);
    }

    tile.state<State>(thread) = state;
    cells.store(row_of(work.tile), work.steps_done, activations, state);
  }
  for (int index = 0; index < plan.tiles; ++index) {
    cells.pause(row_of(index), ForwardTile(plan, index).state<State>(thread));
  }
}

template <typename T, typename Cell>
__global__ void __launch_bounds__(kBlockThreads, 1)
    rnn_cluster_forward(ForwardArgs args, Plan plan, Workspace workspace) {
#if HIGHWAY_HAS_HOPPER
  ForwardTile::init_all(plan, kCellWarps);
  run_cluster_roles(
      plan, [&](int warp) { multiply<T, Cell::shape().gates>(args.layer, plan, workspace, warp); },
      [&](int thread) { run_cells<T, Cell>(args, plan, thread); });
#endif
}

}  // namespace

void cluster_forward(const ForwardArgs& args, const Plan& plan, const Workspace& workspace,
                     cudaStream_t stream) {
  dispatch_persistent_cell(args.layer, [&](auto element, auto cell) {
    Launch(dim3(plan.blocks, plan.replicas), kBlockThreads, stream)
        .with_shared(plan.shared_bytes())
        .in_clusters_of(plan.blocks)
        .run(rnn_cluster_forward<decltype(element), decltype(cell)>, args, plan, workspace);
  });
}

}  // namespace highway_ext::rnn::cuda
