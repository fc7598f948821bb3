// Forward recurrence as tiled products. A tile has every gate of 32 units, so its sums are all
// that those units' cells need.
#include "rnn/cuda/tiled.cuh"

namespace highway_ext::rnn::cuda {
namespace {

template <typename T, typename Cell>
__device__ __forceinline__ void apply(const ForwardArgs& args, void* carried,
                                      const tiled::Share& share, int step) {
  const ForwardStep<T, Cell, tiled::kUnits> cells(args, carried, share.unit, step);
  const auto hand_on = [&](int row, const auto& values) {
    *share.operand<T>(/*of_next=*/true, row, share.unit) = to_tf32(values);
  };
  for (int row = share.first_row; row < share.end_row; row += share.stride) {
    step < 0 ? hand_on(row, cells.first_operand(row)) : cells.prefetch(row);
  }
  if (step < 0) return;
  share.for_each_row<Cell::shape().gates, sizeof(T) == 2>(
      // A Projection's last operand is in the buffer that it writes again.
      [&](int row) {
        return cells.load(row, share.operand<T>(kIsProjection<Cell>, row, share.unit));
      },
      [&](int row, const auto& loaded) {
        cells.take(
            row, loaded, [&](Sequence, auto& z) { share.add_sums<Cell::shape().gates>(row, z); },
            [&](const auto& values) { hand_on(row, values); });
      });
}

template <typename T, typename Cell>
__global__ void __launch_bounds__(tiled::kThreads, 1)
    rnn_tiled_forward(const HIGHWAY_GRID_CONSTANT TwoCells<ForwardArgs> args,
                      const HIGHWAY_GRID_CONSTANT Plan plan,
                      const HIGHWAY_GRID_CONSTANT TiledLaunch launch) {
#if HIGHWAY_HAS_HOPPER
  // An LSTM's tiles have as many columns as a Projection's wide ones.
  constexpr int kColumns = Cell::shape().gates * kNarrowUnits;
  static_assert(Lstm::shape().gates * kNarrowUnits == kWideUnits);
  tiled::run_roles<T, Cell, kColumns, std::is_same_v<Cell, Lstm> ? kNarrowUnits : kColumns>(
      args, plan, launch,
      [&](auto cell, const ForwardArgs& own, const tiled::Share& share, int round) {
        const int step = (has_projection<Cell>(args.own.layer) ? (round + 1) / 2 : round) - 1;
        apply<T, decltype(cell)>(own, launch.carried, share, step);
      });
#endif
}

}  // namespace

void tiled_forward(const ForwardArgs& args, const Plan& plan, const Workspace& workspace,
                   cudaStream_t stream) {
  const TiledLaunch launch = TiledLayout(plan, args.layer).launch(workspace, true);
  dispatch_persistent_cell(args.layer, [&](auto element, auto cell) {
    tiled::launch(rnn_tiled_forward<decltype(element), decltype(cell)>, plan, stream,
                  share_out(args, launch.unread), plan, launch);
  });
}

}  // namespace highway_ext::rnn::cuda
