// Forward recurrence by blocks that exchange h through L2.
//
// A block holds every gate of its groups, and each group's MMA warps split the sum over h between
// them. Their partials stay in the block. A cell warp sends its share of the new h to the replica's
// one exchange slot for its tile. There are two ways for h to come back:
//
//   stamped   Each MMA warp polls for the slices that it multiplies. This is the quicker for one
//             tile, but the warp can do nothing else meanwhile.
//   counted   The cell warp waits at a counter, and then copies all of h into shared memory. This
//             takes longer, but the MMA warps work on the other tiles. It needs Ampere.
//
// The tile's barriers protect what is in shared memory. A block can be only one step ahead of
// another, since its next step needs that one's h, so the slot's two buffers are enough.
#include "rnn/cuda/forward_cells.cuh"
#include "rnn/cuda/grid.cuh"
#include "rnn/cuda/split_weights.cuh"

namespace highway_ext::rnn::cuda {
namespace {

template <typename T, int kGates, bool kCounts, typename AnyWeights>
__device__ __forceinline__ void multiply(const Layer& layer, const Plan& plan,
                                         const WeightShare& share, const AnyWeights& weights) {
  const int first_slice = share.first_slice;
  const auto for_each_tile = [&](auto add_products) {
    for (TileStep work; work.steps_done < plan.rounds * layer.steps; work = work.next(plan)) {
      const GridTile tile(plan, work.tile);
      float4 sums[kGates];
      // The other blocks send at about the same time as this one. Earlier polls would only load L2.
      tile.await_cell_warps(work.steps_done);
      add_products(work, sums);
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate) {
        store_partial(tile.partials() + (share.warp * kGates + gate) * kPartialBytes, sums[gate]);
      }
      tile.give_to_cell_warps();
    }
  };

  if constexpr (kCounts) {
    weights.with_resident_count([&](auto count) {
      for_each_tile([&](TileStep work, auto& sums) {
        weights.multiply(
            count, GridTile(plan, work.tile).operand() + first_slice * kOperandSliceBytes, sums);
      });
    });
  } else {
    // The instructions for slices that a warp does not have would cost as much as those that it
    // has.
    constexpr int kAtOnce = AnyWeights::kSlicesAtOnce;
    const int slices = min(plan.slices, plan.exchanged_slices - first_slice);
    const int first_run = slices <= AnyWeights::kLongestRun ? slices : kPolledSlices;
    with_constant<1, AnyWeights::kLongestRun / kAtOnce>(first_run / kAtOnce, [&](auto run) {
      constexpr int kRun = decltype(run)::value * kAtOnce;
      for_each_tile([&](TileStep work, auto& sums) {
        const OperandBuffer buffer =
            operand_buffer(plan, share.workspace, work.tile, 0, work.steps_done);
        const auto await = [&](int done, int count) {
          return await_slices<T, kRun>(buffer, first_slice + done, count);
        };
        weights.template multiply_runs<kRun>(slices, await, sums);
      });
    });
  }
}

template <typename T, typename Cell, bool kCounts, int kUnits>
__device__ void run_cells(const ForwardArgs& args, const Plan& plan, const Workspace& workspace,
                          int index, int own_group) {
  using ThreadCells = ForwardCells<T, Cell, kUnits>;
  const int group = blockIdx.x * plan.groups + own_group;
  const CellCoords<T, kUnits> coords(plan, threadIdx.x % (kGroupUnits * kTileRows / kUnits));
  const ThreadCells cells(args, group * kGroupUnits + coords.unit);
  const GridTile tile(plan, index);
  const std::byte* partials = tile.partials() +
                              own_group * plan.partials * ThreadCells::kGates * kPartialBytes +
                              quad_offset(coords.row, coords.unit / kGridCellUnits) +
                              coords.unit % kGridCellUnits * sizeof(float);
  const auto exchange = Exchange::for_operands(plan, workspace);
  const auto publish = [&](int steps_done, const typename ThreadCells::Stored& h) {
    if constexpr (kCounts) {
      const int buffer = exchange.buffer_of(index, 0, steps_done);
      coords.write_operand(exchange.contents(buffer), group, h);
      exchange.signal(buffer, lane_index() == 0);
    } else {
      operand_buffer(plan, workspace, index, 0, steps_done).send(coords, group, h);
      tile.give_to_mma_warps();
    }
  };

  typename ThreadCells::Inputs inputs{};
  for (int round = 0, steps_done = 0; round < plan.rounds; ++round) {
    const int row = plan.first_row(round, blockIdx.y, index) + coords.row;
    auto state = cells.start(row);
    publish(steps_done, state.operand);
    if constexpr (!kCounts) cells.load(state.sequence, 0, inputs);
    for (int step = 0; step < args.layer.steps; ++step, ++steps_done) {
      if constexpr (kCounts) {
        exchange.receive(exchange.buffer_of(index, 0, steps_done), steps_done, tile.operand());
        tile.give_to_mma_warps();
        cells.load(state.sequence, step, inputs);
      }
      auto activations = cells.add_bias(inputs);
      cells.prefetch(state.sequence, step + 1 + kPrefetchSteps);
      if constexpr (!kCounts) cells.load(state.sequence, step + 1, inputs);

      tile.await_mma_warps(steps_done);
      add_quads<ThreadCells::kGates>(activations.z, partials, plan.partials);
      cells.advance(activations, state);
      if (step + 1 < args.layer.steps) publish(steps_done + 1, state.operand);
      cells.store(row, step, activations, state);
    }
    if constexpr (!kCounts) cells.pause(row, state);
  }
}

template <typename T, typename Cell, bool kCounts, bool kMovesRegisters>
__global__ void __launch_bounds__(kBlockThreads, 1)
    rnn_grid_forward(ForwardArgs args, Plan plan, Workspace workspace) {
  constexpr int kResident = forward_resident_fragments(kCounts, kMovesRegisters);
  if constexpr ((HIGHWAY_HAS_AMPERE || !kCounts) && (HIGHWAY_HAS_HOPPER || !kMovesRegisters)) {
    run_grid_roles<T, kMovesRegisters>(
        plan,
        [&](int warp, auto as_turing) {
          constexpr bool kAsTuring = decltype(as_turing)::value && !kCounts;
          constexpr int kGates = Cell::shape().gates;
          const int group = blockIdx.x * plan.groups + warp / plan.partials;
          const WeightShare share{workspace,      fragment_shape(Pass::kForward, args.layer),
                                  group * kGates, warp % plan.partials * plan.slices,
                                  plan.slices,    warp};
          with_weights<T, kGates, kResident, kAsTuring>(plan, share, [&](const auto& weights) {
            multiply<T, kGates, kCounts>(args.layer, plan, share, weights);
          });
        },
        [&](auto tile, int group) {
          if constexpr (!kCounts) {
            if (plan.group_warps == 2)
              return run_cells<T, Cell, false, kGridCellUnits / 2>(args, plan, workspace, tile,
                                                                   group);
          }
          run_cells<T, Cell, kCounts, kGridCellUnits>(args, plan, workspace, tile, group);
        });
  }
}

}  // namespace

void grid_forward(const ForwardArgs& args, const Plan& plan, const Workspace& workspace,
                  cudaStream_t stream) {
  dispatch_persistent_cell(args.layer, [&](auto element, auto cell) {
    using T = decltype(element);
    using Cell = decltype(cell);
    const auto kernel = !plan.is_counted()     ? rnn_grid_forward<T, Cell, false, false>
                        : plan.moves_registers ? rnn_grid_forward<T, Cell, true, true>
                                               : rnn_grid_forward<T, Cell, true, false>;
    launch_grid(kernel, plan, stream, args, plan, workspace);
  });
}

}  // namespace highway_ext::rnn::cuda
