// Backward recurrence for large batches.
//
// The gate gradients are five times as large as h, so a crew reads only a quarter of them: those of
// its *band*, which is every fourth group. It makes partials for its *column* of four neighbouring
// groups, keeps its own, and trades the other three with the crews that own them.
//
// A thread trades only with its three counterparts, so partials need no counter and no fence. Each
// piece of 16 bytes carries its beat in its lowest bit, and the reader waits for that. A crew can
// be only one beat ahead of its column, so two buffers are enough.
#include "rnn/cuda/backward_cells.cuh"
#include "rnn/cuda/bulk.cuh"

namespace highway_ext::rnn::cuda {
namespace {

using bulk::kRows;
using bulk::kUnits;

__device__ int band_of_block() { return blockIdx.x % kBulkBands; }

// Level 0 of a crew's product is for its own group.
[[maybe_unused]] __device__ int group_at(const Plan& plan, int own_group, int level) {
  const int column = blockIdx.x / kBulkBands * plan.groups + own_group;
  return column * kBulkBands + (band_of_block() + level) % kBulkBands;
}

template <typename Crew>
class Trade {
 public:
  __device__ Trade(const Plan& plan, const Workspace& workspace, const Crew& crew)
      : plan_(plan), crew_(crew), mail_(Mailboxes::for_partials(plan, workspace)) {}

  __device__ void send(int beat, const typename Crew::Sums& sums) const {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const int level = 1 + piece / kRows;
      const auto bits = [&](int unit) {
        return __float_as_uint(sums[bulk::sum_index(level, piece % kRows, unit)]);
      };
      ptx::store_whole(place(level, beat, piece),
                       {bits(0) & ~1u | stamp(beat), bits(1), bits(2), bits(3)});
    }
  }

  // Adds the other bands' partials to the crew's own, in a fixed order.
  __device__ void receive(int beat, const typename Crew::Sums& sums,
                          Vector<float, kUnits> (&totals)[kRows]) const {
    uint4 pieces[kPieces];
    for (uint32_t stale = 1; stale % 2 == 1;) {
      stale = 0;
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        pieces[piece] = ptx::load_whole(place(0, beat, piece));
      }
#pragma unroll
      for (const uint4& piece : pieces) stale |= piece.x ^ stamp(beat);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int unit = 0; unit < kUnits; ++unit) totals[i][unit] = sums[bulk::sum_index(0, i, unit)];
#pragma unroll
      for (int piece = i; piece < kPieces; piece += kRows) {
        const uint4 bits = pieces[piece];
        totals[i][0] += __uint_as_float(bits.x & ~1u), totals[i][1] += __uint_as_float(bits.y);
        totals[i][2] += __uint_as_float(bits.z), totals[i][3] += __uint_as_float(bits.w);
      }
    }
  }

 private:
  static constexpr int kPieces = (kBulkBands - 1) * kRows;

  // The mailboxes start as zeros, and each buffer serves every other beat.
  __device__ static uint32_t stamp(int beat) { return ~beat >> 1 & 1; }

  __device__ uint4* place(int level, int beat, int piece) const {
    const int buffer = mail_.buffer_of(crew_.tile, group_at(plan_, crew_.group, level), beat);
    return reinterpret_cast<uint4*>(mail_.contents(buffer)) + piece * kCrewThreads +
           threadIdx.x % kCrewThreads;
  }

  const Plan& plan_;
  const Crew& crew_;
  const Mailboxes mail_;
};

template <typename T, bool kHighway>
__device__ void run_crew(const BackwardArgs& args, const Plan& plan, const Workspace& workspace,
                         float* bias_terms, int warp) {
  using Cells = BackwardCells<T, kHighway, kUnits>;
  using Crew = bulk::Crew<T, kBulkBands>;
  Crew crew(plan, warp);
  const int group = group_at(plan, crew.group, 0), column = group / kBulkBands;
  Cells cells(args, group * kGroupUnits + crew.unit());
  const auto mail = Mailboxes::for_operands(plan, workspace);
  const Trade trade(plan, workspace, crew);

  const bool calls[]{crew.calls_for(0, group), crew.calls_for(1, group)};
  typename Crew::Sums sums{};
  for (int round = 0, beat = 0; round < plan.rounds; ++round) {
    const int first_row = plan.first_row(round, blockIdx.y, crew.tile);
    typename Cells::Carried carried[kRows];
    typename Cells::Step steps[kRows];
    typename Cells::Values totals[kRows]{};
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      carried[i] = cells.start(first_row + crew.row(i));
      typename Cells::Inputs inputs{};
      cells.load(carried[i].track, args.layer.steps - 1, inputs);
      steps[i] = cells.differentiate(inputs);
    }
    for (int number = args.layer.steps - 1; number >= 0; --number, ++beat) {
      const int buffer = mail.buffer_of(crew.tile, band_of_block(), beat);
      typename Cells::Gradients gradients[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        gradients[i] = cells.retreat(number, steps[i], totals[i], carried[i]);
#pragma unroll
        for (int gate = 0; gate < Cells::kGates; ++gate) {
          crew.write_operand(mail.contents(buffer), column * Cells::kGates + gate, i,
                             gradients[i].z[gate]);
        }
      }
      mail.post(buffer, lane_index() == 0);
      typename Cells::Inputs inputs[kRows]{};
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        cells.load(carried[i].track, number - 1, inputs[i]);
        if (calls[i]) cells.prefetch_whole(carried[i].track, number - 2);
        cells.store(first_row + crew.row(i), carried[i].track, number, gradients[i]);
      }

      crew.multiply(sums);
      trade.send(beat, sums);
#pragma unroll
      for (int i = 0; i < kRows; ++i) steps[i] = cells.differentiate(inputs[i]);
      trade.receive(beat, sums, totals);
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) cells.finish(first_row + crew.row(i), totals[i], carried[i]);
  }
  const int first_term = plan.first_row(0, blockIdx.y, crew.tile) / kRows;
  cells.store_bias_terms(bias_terms, first_term + threadIdx.x % kCrewThreads / 4);
}

template <typename T, bool kHighway>
__global__ void __launch_bounds__(bulk::kThreads, 1)
    lstm_bulk_backward(BackwardArgs args, Plan plan, Workspace workspace, float* bias_terms) {
#if HIGHWAY_HAS_HOPPER
  constexpr int kGroupSlices = gate_count(kHighway) * slices_per_group(sizeof(T));
  bulk::set_up<kBulkBands>(plan, workspace, fragment_shape(Pass::kBackward, args.layer),
                           [&](int group, int level, int slice) {
                             const int source = slice / kGroupSlices * kBulkBands + band_of_block();
                             return make_int2(group_at(plan, group, level),
                                              source * kGroupSlices + slice % kGroupSlices);
                           });
  bulk::run_roles(args.layer, plan, workspace, band_of_block(), [&](int warp) {
    run_crew<T, kHighway>(args, plan, workspace, bias_terms, warp);
  });
#endif
}

}  // namespace

void bulk_backward(const BackwardArgs& args, const Plan& plan, const Workspace& workspace,
                   float* bias_terms, cudaStream_t stream) {
  dispatch_tensor_core_cell(args.layer, [&](auto element, auto highway) {
    bulk::launch(lstm_bulk_backward<decltype(element), highway()>, plan, stream, args, plan,
                 workspace, bias_terms);
  });
}

}  // namespace highway_ext::rnn::cuda
