// Forward recurrence for large batches.
//
// A crew holds every gate of its 16 units, and sums over the whole of h, so there are no partials.
// It posts its share of the new h to the tile's one mailbox.
#include "rnn/cuda/bulk.cuh"
#include "rnn/cuda/forward_cells.cuh"

namespace highway_ext::rnn::cuda {
namespace {

using bulk::kRows;
using bulk::kUnits;

template <typename T, bool kHighway>
__device__ void run_crew(const ForwardArgs& args, const Plan& plan, const Workspace& workspace,
                         int warp) {
  using Cells = ForwardCells<T, kHighway, kUnits>;
  using Crew = bulk::Crew<T, Cells::kGates>;
  Crew crew(plan, warp);
  const int group = blockIdx.x * plan.groups + crew.group;
  const Cells cells(args, group * kGroupUnits + crew.unit());
  const auto mail = Mailboxes::for_operands(plan, workspace);

  const bool calls[]{crew.calls_for(0, group), crew.calls_for(1, group)};
  typename Cells::Carried carried[kRows];
  typename Cells::Inputs inputs[kRows]{};
  typename Crew::Sums sums{};
  const auto publish = [&](int beat) {
    const int buffer = mail.buffer_of(crew.tile, 0, beat);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      crew.write_operand(mail.contents(buffer), group, i, carried[i].operand);
    }
    mail.post(buffer, lane_index() == 0);
  };

  for (int round = 0, beat = 0; round < plan.rounds; ++round) {
    const int first_row = plan.first_row(round, blockIdx.y, crew.tile);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      carried[i] = cells.start(first_row + crew.row(i));
      cells.load(carried[i].track, 0, inputs[i]);
    }
    publish(beat);
    for (int number = 0; number < args.layer.steps; ++number, ++beat) {
      typename Cells::Step steps[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        steps[i] = cells.add_bias(inputs[i]);
        cells.load(carried[i].track, number + 1, inputs[i]);
        if (calls[i]) cells.prefetch_whole(carried[i].track, number + 2);
      }
      crew.multiply(sums);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
#pragma unroll
        for (int at = 0; at < Cells::kGates * kUnits; ++at) {
          steps[i].z[at / kUnits][at % kUnits] +=
              sums[bulk::sum_index(at / kUnits, i, at % kUnits)];
        }
        cells.advance(steps[i], carried[i]);
      }
      if (number + 1 < args.layer.steps) publish(beat + 1);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        cells.store(first_row + crew.row(i), number, steps[i], carried[i]);
      }
    }
  }
}

template <typename T, bool kHighway>
__global__ void __launch_bounds__(bulk::kThreads, 1)
    lstm_bulk_forward(ForwardArgs args, Plan plan, Workspace workspace) {
#if HIGHWAY_HAS_HOPPER
  constexpr int kGates = gate_count(kHighway);
  bulk::set_up<kGates>(plan, workspace, fragment_shape(Pass::kForward, args.layer),
                       [&](int group, int gate, int slice) {
                         return make_int2((blockIdx.x * plan.groups + group) * kGates + gate,
                                          slice);
                       });
  bulk::run_roles(args.layer, plan, workspace, /*box=*/0,
                  [&](int warp) { run_crew<T, kHighway>(args, plan, workspace, warp); });
#endif
}

}  // namespace

void bulk_forward(const ForwardArgs& args, const Plan& plan, const Workspace& workspace,
                  cudaStream_t stream) {
  dispatch_tensor_core_cell(args.layer, [&](auto element, auto highway) {
    bulk::launch(lstm_bulk_forward<decltype(element), highway()>, plan, stream, args, plan,
                 workspace);
  });
}

}  // namespace highway_ext::rnn::cuda
