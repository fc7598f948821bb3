// Backward recurrence for layers whose recurrent weights fit in one cluster.
//
// A block holds the same weights as in the forward pass, transposed. Its operand is the gate
// gradients of its own 32 units, and never leaves the block, since sending it would take five times
// the traffic of h. Instead, its MMA warps compute a partial for every group in the layer. They
// send each from their registers to the block that owns the group, where it counts towards
// `partials_ready`.
//
// The barrier `multiplied` protects the operand. A peer can be only one step ahead, because its
// next step needs our partials, so two sets of partials are enough.
#include "common/cuda/launch.cuh"
#include "rnn/cuda/backward_cells.cuh"
#include "rnn/cuda/cluster.cuh"
#include "rnn/cuda/split_weights.cuh"

namespace highway_ext::rnn::cuda {
namespace {

using BackwardTile = Tile</*kOperands=*/1, /*kPartialSets=*/2>;

template <typename T, int kGates, int kHeight>
__device__ void multiply(const Layer& layer, const Plan& plan, const Workspace& workspace,
                         int warp) {
  constexpr int kSlices = kClusterBlockGroups * kGates * slices_per_group(sizeof(T));
  const int first_slice = blockIdx.x * kSlices;
  const WeightShare share{workspace,      fragment_shape(Pass::kBackward, layer),
                          warp * kHeight, first_slice,
                          kSlices,        warp};
  const int partial_offset =
      blockIdx.x * kClusterBlockGroups * kPartialBytes + partial_offset_of_lane();

  with_weights<T, kHeight, kClusterResidentFragments>(plan, share, [&](const auto& weights) {
    for (TileStep work; work.steps_done < layer.steps; work = work.next(plan)) {
      const BackwardTile tile(plan, work.tile);
      tile.barriers().operand_ready[0].wait(work.steps_done);
      float4 sums[kHeight];
      multiply_by(weights, tile.operand(), sums);
#pragma unroll
      for (int fragment_row = 0; fragment_row < kHeight; ++fragment_row) {
        const unsigned group = warp * kHeight + fragment_row, owner = group / kClusterBlockGroups;
        ptx::st_async(owner, plan.blocks,
                      tile.partials(work.buffer()) + partial_offset +
                          group % kClusterBlockGroups * kPartialBytes,
                      as_partial(sums[fragment_row]),
                      tile.barriers().partials_ready[work.buffer()]);
      }
      tile.barriers().multiplied.arrive();
    }
  });
}

template <typename T, typename Cell>
__device__ void run_cells(const BackwardArgs& args, const Plan& plan, float* bias_terms,
                          int thread) {
  using ThreadCells = BackwardCells<T, Cell, kClusterCellUnits>;
  using State = typename ThreadCells::State;
  const CellCoords<T, kClusterCellUnits> coords(plan, thread);
  ThreadCells cells(args,
                    (blockIdx.x * kClusterBlockGroups + coords.group) * kGroupUnits + coords.unit);
  const int first_row = plan.first_row(0, blockIdx.y, 0) + coords.row;
  const auto row_of = [&](int tile) { return first_row + tile * kTileRows; };
  const auto step_of = [&](TileStep work) { return args.layer.steps - 1 - work.steps_done; };
  typename ThreadCells::Inputs inputs{};
  const auto load = [&](TileStep work) {
    const Sequence sequence = BackwardTile(plan, work.tile).state<State>(thread).sequence;
    cells.prefetch(sequence, step_of(work) - kPrefetchSteps);
    cells.load(sequence, step_of(work), inputs);
  };
  // Returns the sums that the MMA warps computed from this tile's previous operand.
  const auto collect = [&](TileStep work) {
    typename ThreadCells::Values sums{};
    if (work.steps_done == 0) return sums;
    const TileStep before{work.steps_done - 1, work.tile};
    const BackwardTile tile(plan, work.tile);
    tile.barriers().multiplied.wait(before.steps_done);
    tile.barriers().partials_ready[before.buffer()].wait(before.phase());
    coords.template add_partials<1, kBackwardPartialsAtOnce>(
        &sums, tile.partials(before.buffer()) + coords.group * kPartialBytes, plan.partials,
        kClusterBlockGroups);
    return sums;
  };

  for (int index = 0; index < plan.tiles; ++index) {
    BackwardTile(plan, index).state<State>(thread) = cells.start(row_of(index));
  }

  TileStep work;
  load(work);
  for (; work.steps_done < args.layer.steps; work = work.next(plan)) {
    const BackwardTile tile(plan, work.tile);
    const auto derivatives = cells.differentiate(inputs);
    load(work.next(plan));

    // The state is read only now, which leaves the partials registers to be loaded together.
    const auto sums = collect(work);
    State state = tile.state<State>(thread);
    const auto gradients = cells.backpropagate(step_of(work), derivatives, sums, state);
#pragma unroll
    for (int gate = 0; gate < ThreadCells::kGates; ++gate) {
      coords.write_operand(tile.operand(), coords.group * ThreadCells::kGates + gate,
                           gradients.z[gate]);
    }
    tile.barriers().operand_ready[0].arrive();
    if (thread == 0) {
      tile.barriers().partials_ready[work.buffer()].arrive_expect_tx(
          plan.blocks * kClusterBlockGroups * kPartialBytes);
    }

    tile.state<State>(thread) = state;
    cells.store(row_of(work.tile), state.sequence, step_of(work), gradients);
  }

  for (; work.tile < plan.tiles; ++work.tile) {
    cells.finish(row_of(work.tile), collect(work),
                 BackwardTile(plan, work.tile).state<State>(thread));
  }
  cells.store_bias_terms(bias_terms, blockIdx.y * kTileRows + coords.row);
}

template <typename T, typename Cell>
__global__ void __launch_bounds__(kBlockThreads, 1)
    rnn_cluster_backward(BackwardArgs args, Plan plan, Workspace workspace, float* bias_terms) {
#if HIGHWAY_HAS_HOPPER
  constexpr int kGates = Cell::shape().gates;
  BackwardTile::init_all(plan, kCellWarps);
  run_cluster_roles(
      plan,
      [&](int warp) {
        if (plan.height == 2) multiply<T, kGates, 2>(args.layer, plan, workspace, warp);
        if (plan.height == 3) multiply<T, kGates, 3>(args.layer, plan, workspace, warp);
        if (plan.height == 4) multiply<T, kGates, 4>(args.layer, plan, workspace, warp);
      },
      [&](int thread) { run_cells<T, Cell>(args, plan, bias_terms, thread); });
#endif
}

}  // namespace

void cluster_backward(const BackwardArgs& args, const Plan& plan, const Workspace& workspace,
                      float* bias_terms, cudaStream_t stream) {
  dispatch_persistent_cell(args.layer, [&](auto element, auto cell) {
    Launch(dim3(plan.blocks, plan.replicas), kBlockThreads, stream)
        .with_shared(plan.shared_bytes())
        .in_clusters_of(plan.blocks)
        .run(rnn_cluster_backward<decltype(element), decltype(cell)>, args, plan, workspace,
             bias_terms);
  });
}

}  // namespace highway_ext::rnn::cuda
