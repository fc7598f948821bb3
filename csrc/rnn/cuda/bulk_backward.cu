// Backward recurrence for large batches.
//
// The gate gradients are five times as large as h, so the product is split four ways along K. A
// warpgroup reads only the gradients of its *split*, which is every fourth group. It computes
// partials for a *column* of four neighbouring groups, keeps the one for its own group, and
// exchanges the other three with the warpgroups that own them.
//
// A thread exchanges only with its three counterparts, so the partials need no counter and no
// fence. Instead, the lowest bit of each 16-byte vector is a flag that identifies the step, and the
// reader polls for it. A warpgroup can be only one step ahead of its column, so two buffers are
// enough.
#include "rnn/cuda/backward_cells.cuh"
#include "rnn/cuda/bulk.cuh"

namespace highway_ext::rnn::cuda {
namespace {

using bulk::kRows;
using bulk::kUnits;

__device__ int split_of_block() { return blockIdx.x % kBulkSplits; }

// Returns the group that a fragment row computes for. Row 0 is for the warpgroup's own group.
[[maybe_unused]] __device__ int group_at(const Plan& plan, int own_group, int fragment_row) {
  const int column = blockIdx.x / kBulkSplits * plan.groups + own_group;
  return column * kBulkSplits + (split_of_block() + fragment_row) % kBulkSplits;
}

template <typename Warpgroup>
class SplitKReduction {
 public:
  __device__ SplitKReduction(const Plan& plan, const Workspace& workspace,
                             const Warpgroup& warpgroup)
      : plan_(plan), warpgroup_(warpgroup), exchange_(Exchange::for_partials(plan, workspace)) {}

  __device__ void send(int steps_done, const typename Warpgroup::Sums& sums) const {
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
      const int fragment_row = 1 + vector / kRows;
      const auto bits = [&](int unit) {
        return __float_as_uint(sums[bulk::sum_index(fragment_row, vector % kRows, unit)]);
      };
      ptx::st_relaxed_b128(place(fragment_row, steps_done, vector),
                           {bits(0) & ~1u | flag_of(steps_done), bits(1), bits(2), bits(3)});
    }
  }

  // Adds the other splits' partials to the warpgroup's own, in a fixed order.
  __device__ void receive(int steps_done, const typename Warpgroup::Sums& sums,
                          Vector<float, kUnits> (&totals)[kRows]) const {
    uint4 vectors[kVectors];
    for (uint32_t stale = 1; stale % 2 == 1;) {
      stale = 0;
#pragma unroll
      for (int vector = 0; vector < kVectors; ++vector) {
        vectors[vector] = ptx::ld_relaxed_b128(place(0, steps_done, vector));
      }
#pragma unroll
      for (const uint4& vector : vectors) stale |= vector.x ^ flag_of(steps_done);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int unit = 0; unit < kUnits; ++unit) totals[i][unit] = sums[bulk::sum_index(0, i, unit)];
#pragma unroll
      for (int vector = i; vector < kVectors; vector += kRows) {
        const uint4 bits = vectors[vector];
        totals[i][0] += __uint_as_float(bits.x & ~1u), totals[i][1] += __uint_as_float(bits.y);
        totals[i][2] += __uint_as_float(bits.z), totals[i][3] += __uint_as_float(bits.w);
      }
    }
  }

 private:
  static constexpr int kVectors = (kBulkSplits - 1) * kRows;

  // The buffers start as zeros and each serves every other step, so the flag goes 1, 1, 0, 0.
  __device__ static uint32_t flag_of(int steps_done) { return ~steps_done >> 1 & 1; }

  __device__ uint4* place(int fragment_row, int steps_done, int vector) const {
    const int buffer = exchange_.buffer_of(
        warpgroup_.tile, group_at(plan_, warpgroup_.group, fragment_row), steps_done);
    return reinterpret_cast<uint4*>(exchange_.contents(buffer)) + vector * kWarpgroupThreads +
           threadIdx.x % kWarpgroupThreads;
  }

  const Plan& plan_;
  const Warpgroup& warpgroup_;
  const Exchange exchange_;
};

template <typename T, typename Cell>
__device__ void run_consumer(const BackwardArgs& args, const Plan& plan, const Workspace& workspace,
                             float* bias_terms, int warp) {
  using ThreadCells = BackwardCells<T, Cell, kUnits>;
  using Warpgroup = bulk::Warpgroup<T, kBulkSplits>;
  Warpgroup warpgroup(plan, warp);
  const int group = group_at(plan, warpgroup.group, 0), column = group / kBulkSplits;
  ThreadCells cells(args, group * kGroupUnits + warpgroup.unit());
  const auto exchange = Exchange::for_operands(plan, workspace);
  const SplitKReduction reduction(plan, workspace, warpgroup);

  const bool prefetches[]{warpgroup.prefetches_row(0, group), warpgroup.prefetches_row(1, group)};
  typename Warpgroup::Sums sums{};
  for (int round = 0, steps_done = 0; round < plan.rounds; ++round) {
    const int first_row = plan.first_row(round, blockIdx.y, warpgroup.tile);
    typename ThreadCells::State state[kRows];
    typename ThreadCells::Derivatives derivatives[kRows];
    typename ThreadCells::Values totals[kRows]{};
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      state[i] = cells.start(first_row + warpgroup.row(i));
      typename ThreadCells::Inputs inputs{};
      cells.load(state[i].sequence, args.layer.steps - 1, inputs);
      derivatives[i] = cells.differentiate(inputs);
    }
    for (int step = args.layer.steps - 1; step >= 0; --step, ++steps_done) {
      const int buffer = exchange.buffer_of(warpgroup.tile, split_of_block(), steps_done);
      typename ThreadCells::Gradients gradients[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        gradients[i] = cells.backpropagate(step, derivatives[i], totals[i], state[i]);
#pragma unroll
        for (int gate = 0; gate < ThreadCells::kGates; ++gate) {
          warpgroup.write_operand(exchange.contents(buffer), column * ThreadCells::kGates + gate, i,
                                  gradients[i].z[gate]);
        }
      }
      exchange.signal(buffer, lane_index() == 0);
      typename ThreadCells::Inputs inputs[kRows]{};
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        cells.load(state[i].sequence, step - 1, inputs[i]);
        if (prefetches[i]) cells.prefetch_whole(state[i].sequence, step - 2);
        cells.store(first_row + warpgroup.row(i), state[i].sequence, step, gradients[i]);
      }

      warpgroup.multiply(sums);
      reduction.send(steps_done, sums);
#pragma unroll
      for (int i = 0; i < kRows; ++i) derivatives[i] = cells.differentiate(inputs[i]);
      reduction.receive(steps_done, sums, totals);
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) cells.finish(first_row + warpgroup.row(i), totals[i], state[i]);
  }
  const int first_term = plan.first_row(0, blockIdx.y, warpgroup.tile) / kRows;
  cells.store_bias_terms(bias_terms, first_term + threadIdx.x % kWarpgroupThreads / 4);
}

template <typename T, typename Cell>
__global__ void __launch_bounds__(bulk::kThreads, 1)
    rnn_bulk_backward(BackwardArgs args, Plan plan, Workspace workspace, float* bias_terms) {
#if HIGHWAY_HAS_HOPPER
  constexpr int kGroupSlices = Cell::shape().gates * slices_per_group(sizeof(T));
  bulk::set_up<kBulkSplits>(plan, workspace, fragment_shape(Pass::kBackward, args.layer),
                            [&](int group, int fragment_row, int slice) {
                              const int source =
                                  slice / kGroupSlices * kBulkSplits + split_of_block();
                              return make_int2(group_at(plan, group, fragment_row),
                                               source * kGroupSlices + slice % kGroupSlices);
                            });
  bulk::run_roles(args.layer, plan, workspace, split_of_block(), [&](int warp) {
    run_consumer<T, Cell>(args, plan, workspace, bias_terms, warp);
  });
#endif
}

}  // namespace

void bulk_backward(const BackwardArgs& args, const Plan& plan, const Workspace& workspace,
                   float* bias_terms, cudaStream_t stream) {
  dispatch_persistent_cell(args.layer, [&](auto element, auto cell) {
    bulk::launch(rnn_bulk_backward<decltype(element), decltype(cell)>, plan, stream, args, plan,
                 workspace, bias_terms);
  });
}

}  // namespace highway_ext::rnn::cuda
