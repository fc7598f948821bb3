// Backward recurrence as tiled products. The operand is the gate gradients, which is long beside
// the sums, so a tile mostly has splits.
//
// Each cell thread adds what it computes to a row of bias terms that only the same item of another
// step touches. So those additions come in a fixed order.
#include "rnn/cuda/tiled.cuh"

namespace highway_ext::rnn::cuda {
namespace {

template <typename T, typename Cell>
__device__ __forceinline__ void apply(const BackwardArgs& args, void* carried, float* bias_terms,
                                      const tiled::Share& share, int step) {
  BackwardStep<T, Cell, tiled::kUnits> cells(args, carried, share.unit, step);
  for (int row = share.first_row; row < share.end_row; row += share.stride) cells.prefetch(row);
  share.for_each_row<1, sizeof(T) == 2>(
      [&](int row) { return cells.load(row); },
      [&](int row, const auto& loaded) {
        const auto read_sums = [&] {
          Vector<float, tiled::kUnits> sums{};
          share.add_sums<1>(row, &sums);
          return sums;
        };
        cells.take(row, loaded, read_sums, [&](int block, const auto& values) {
          *share.operand<T>(/*of_next=*/true, row, block * args.layer.padded + share.unit) =
              to_tf32(values);
        });
      });
  if constexpr (!kIsProjection<Cell>) {
    if (step == args.layer.steps - 1) {
      cells.cells().store_bias_terms(bias_terms, share.term_row);
    } else if (step >= 0 && share.first_row < share.end_row) {
      cells.cells().add_bias_terms(bias_terms, share.term_row);
    }
  }
}

template <typename T, typename Cell>
__global__ void __launch_bounds__(tiled::kThreads, 1)
    rnn_tiled_backward(const HIGHWAY_GRID_CONSTANT TwoCells<BackwardArgs> args,
                       const HIGHWAY_GRID_CONSTANT Plan plan,
                       const HIGHWAY_GRID_CONSTANT TiledLaunch launch, float* bias_terms) {
#if HIGHWAY_HAS_HOPPER
  tiled::run_roles<T, Cell, kWideUnits, kNarrowUnits>(
      args, plan, launch,
      [&](auto cell, const BackwardArgs& own, const tiled::Share& share, int round) {
        const int steps_done = has_projection<Cell>(args.own.layer) ? round / 2 : round;
        apply<T, decltype(cell)>(own, launch.carried, bias_terms, share,
                                 own.layer.steps - 1 - steps_done);
      });
#endif
}

}  // namespace

void tiled_backward(const BackwardArgs& args, const Plan& plan, const Workspace& workspace,
                    float* bias_terms, cudaStream_t stream) {
  const TiledLaunch launch = TiledLayout(plan, args.layer).launch(workspace, args.wants_state);
  dispatch_persistent_cell(args.layer, [&](auto element, auto cell) {
    tiled::launch(rnn_tiled_backward<decltype(element), decltype(cell)>, plan, stream,
                  share_out(args, launch.unread), plan, launch, bias_terms);
  });
}

}  // namespace highway_ext::rnn::cuda
