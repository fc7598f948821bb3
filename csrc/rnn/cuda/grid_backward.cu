// Backward recurrence by blocks that exchange through L2.
//
// A block's operand is the gate gradients of its own groups. Its MMA warps compute a partial from
// them for every group in the layer, and send each to the cell warp that owns the group.
//
// In a wide layer, a partial from every block to every other would swamp L2. There the transposed
// weights are cut along both dimensions, at the price of a second exchange. The few blocks of one
// *split* of the K dimension pool their gate gradients. They divide the layer's groups between
// them, and each computes partials for its own *column* of groups.
//
// The tile's barriers protect what is in shared memory. Every split needs a partial from every
// other for its next step, so two buffers are enough for each exchange slot.
#include "rnn/cuda/backward_cells.cuh"
#include "rnn/cuda/grid.cuh"
#include "rnn/cuda/split_weights.cuh"

namespace highway_ext::rnn::cuda {
namespace {

template <typename T, int kHeight, bool kAsTuring>
__device__ void multiply(const Layer& layer, const Plan& plan, const Workspace& workspace,
                         int warp) {
  const int column_groups = plan.column_groups(), split = blockIdx.x / plan.pool;
  const int groups = column_groups - warp * kHeight;
  const int first_group = (blockIdx.x % plan.pool + 1) * column_groups - groups;
  const WeightShare share{workspace,   fragment_shape(Pass::kBackward, layer),
                          first_group, split * plan.slices,
                          plan.slices, warp};
  const auto exchange = Exchange::for_partials(plan, workspace);

  with_weights<T, kHeight, kGridResidentFragments, kAsTuring>(
      plan, share, [&](const auto& weights) {
        for (TileStep work; work.steps_done < plan.rounds * layer.steps; work = work.next(plan)) {
          const GridTile tile(plan, work.tile);
          const Stamp stamp(work.steps_done);
          std::byte* slot = ptx::keep_in_register(
              exchange.contents(exchange.buffer_of(work.tile, 0, work.steps_done)));
          tile.await_cell_warps(work.steps_done);
          float4 sums[kHeight];
          multiply_by(weights, tile.operand(), sums);
#pragma unroll
          for (int fragment_row = 0; fragment_row < kHeight; ++fragment_row) {
            if (fragment_row >= groups) break;
            const int partial =
                ((first_group + fragment_row) * plan.partials + split) * kPartialBytes;
            for_words_of(sums[fragment_row], [&](int offset, uint2 word) {
              ptx::st_relaxed(slot + (partial + offset), stamp.on(word));
            });
          }
          tile.give_to_cell_warps();
        }
      });
}

// Copies a cell warp's share of its split's pooled gradients into shared memory.
template <typename T>
__device__ void gather(const Plan& plan, const OperandBuffer& buffer, int own_group,
                       std::byte* operand) {
  const int share = plan.slices >> (plan.groups - 1), end = (own_group + 1) * share;
  for (int first = own_group * share; first < end; first += kHalfWarp) {
    const auto slices = await_slices<T, kHalfWarp>(buffer, first, end - first);
    uint2* columns = reinterpret_cast<uint2*>(operand + first * kOperandSliceBytes) + lane_index();
#pragma unroll
    for (int i = 0; i < kHalfWarp; ++i) {
      if (first + i < end) columns[i * kWarpSize] = slices[i];
    }
  }
}

template <typename T, typename Cell>
__device__ void run_cells(const BackwardArgs& args, const Plan& plan, const Workspace& workspace,
                          float* bias_terms, int index, int own_group) {
  using ThreadCells = BackwardCells<T, Cell, kGridCellUnits>;
  constexpr int kGates = ThreadCells::kGates;
  const int group = blockIdx.x * plan.groups + own_group;
  const CellCoords<T, kGridCellUnits> coords(plan, lane_index());
  ThreadCells cells(args, group * kGroupUnits + coords.unit);
  const GridTile tile(plan, index);
  const int split = blockIdx.x / plan.pool, pooled_group = group - split * plan.pool * plan.groups;
  const int first_partial =
      group * plan.partials * kPartialBytes + quad_offset(coords.row, coords.unit / kGridCellUnits);
  const auto collect = [&](int steps_done) {
    const auto exchange = Exchange::for_partials(plan, workspace);
    const std::byte* first =
        exchange.contents(exchange.buffer_of(index, 0, steps_done)) + first_partial;
    tile.await_mma_warps(steps_done);
    return plan.partials <= kGridMostSplits / 2
               ? await_partials<kGridMostSplits / 2>(first, plan.partials, Stamp(steps_done))
               : await_partials<kGridMostSplits>(first, plan.partials, Stamp(steps_done));
  };

  for (int round = 0, steps_done = 0; round < plan.rounds; ++round) {
    const int row = plan.first_row(round, blockIdx.y, index) + coords.row;
    auto state = cells.start(row);
    const auto load = [&](int step) {
      typename ThreadCells::Inputs inputs{};
      cells.load(state.sequence, step, inputs);
      return inputs;
    };
    auto derivatives = cells.differentiate(load(args.layer.steps - 1));
    typename ThreadCells::Values sums{};
    for (int step = args.layer.steps - 1; step >= 0; --step, ++steps_done) {
      const auto gradients = cells.backpropagate(step, derivatives, sums, state);
      const OperandBuffer buffer = operand_buffer(plan, workspace, index, split, steps_done);
      if (plan.pool == 1) {
#pragma unroll
        for (int gate = 0; gate < kGates; ++gate) {
          coords.write_operand(tile.operand(), own_group * kGates + gate, gradients.z[gate]);
        }
        tile.give_to_mma_warps();
      } else {
#pragma unroll
        for (int gate = 0; gate < kGates; ++gate) {
          buffer.send(coords, pooled_group * kGates + gate, gradients.z[gate]);
        }
      }

      const auto inputs = load(step - 1);
      cells.store(row, state.sequence, step, gradients);
      cells.prefetch(state.sequence, step - 1 - kPrefetchSteps);
      if (plan.pool > 1) {
        gather<T>(plan, buffer, own_group, tile.operand());
        tile.give_to_mma_warps();
      }
      derivatives = cells.differentiate(inputs);
      sums = collect(steps_done);
    }
    cells.finish(row, sums, state);
  }
  cells.store_bias_terms(bias_terms, plan.first_row(0, blockIdx.y, index) + coords.row);
}

template <typename T, typename Cell>
__global__ void __launch_bounds__(kBlockThreads, 1)
    rnn_grid_backward(BackwardArgs args, Plan plan, Workspace workspace, float* bias_terms) {
  run_grid_roles<T>(
      plan,
      [&](int warp, auto as_turing) {
        constexpr bool kAsTuring = decltype(as_turing)::value;
        if (plan.height == 2) multiply<T, 2, kAsTuring>(args.layer, plan, workspace, warp);
        if (plan.height == 3) multiply<T, 3, kAsTuring>(args.layer, plan, workspace, warp);
        if (plan.height == 4) multiply<T, 4, kAsTuring>(args.layer, plan, workspace, warp);
      },
      [&](auto tile, int group) {
        run_cells<T, Cell>(args, plan, workspace, bias_terms, tile, group);
      });
}

}  // namespace

void grid_backward(const BackwardArgs& args, const Plan& plan, const Workspace& workspace,
                   float* bias_terms, cudaStream_t stream) {
  dispatch_persistent_cell(args.layer, [&](auto element, auto cell) {
    launch_grid(rnn_grid_backward<decltype(element), decltype(cell)>, plan, stream, args, plan,
                workspace, bias_terms);
  });
}

}  // namespace highway_ext::rnn::cuda
