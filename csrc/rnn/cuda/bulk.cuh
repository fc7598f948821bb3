// What the two bulk kernels share. They are for batches so large that a step is bound by its
// product, and not by its hand-off.
//
// A block keeps its weights in shared memory, and multiplies with wgmma. Each of its two crews owns
// one group of one tile of 64 rows, and applies the cell to sums that never leave its registers.
//
// A tile's loader waits for the operand's mailbox to fill, and passes it through a ring in shared
// memory, so that the product starts when the first stage is in. `filled` counts a stage's bytes,
// and `drained` the warps that have finished with it.
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/tma.cuh"
#include "common/cuda/wgmma.cuh"
#include "rnn/cuda/mailboxes.cuh"
#include "rnn/cuda/weights.cuh"

namespace highway_ext::rnn::cuda::bulk {

// Registers move between whole warpgroups, so the loaders have one, mostly idle.
inline constexpr int kThreads = (kCrews + 1) * kCrewThreads;
inline constexpr int kCrewRegisters = 232, kLoaderRegisters = 40;

// A thread has these adjacent units, of two rows.
inline constexpr int kUnits = 4, kRows = 2;
// Its sums for each 16 columns of a product.
inline constexpr int kLevelSums = kUnits * kRows;

__device__ constexpr int sum_index(int level, int row, int unit) {
  return level * kLevelSums + unit / 2 * 4 + row * 2 + unit % 2;
}

// Either factor lies in panels of one stage's slices, which are swizzled in pieces of 16 bytes.
inline constexpr int kPitch = kStageSlices * kSliceBytes;
using Panel = ptx::SharedMatrix<kPitch>;

__device__ inline int place_in_panels(int rows, int row, int byte) {
  return (byte / kPitch * rows + row) * kPitch + (byte % kPitch ^ row % 8 * 16);
}

// A place in a tile's ring. The loader and each crew walk it alike.
class Ring {
 public:
  __device__ Ring(const Plan& plan, int tile)
      : first_(ptx::shared_address(shared_memory()) + plan.spilled_bytes +
               tile * plan.stages * kStageBytes),
        barriers_(reinterpret_cast<ptx::Barrier*>(shared_memory() + plan.shared_bytes() -
                                                  (tile + 1) * kBarrierBytes)),
        stages_(plan.stages) {}

  __device__ ptx::Barrier& filled() const { return barriers_[2 * stage_]; }
  __device__ ptx::Barrier& drained() const { return barriers_[2 * stage_ + 1]; }
  __device__ uint32_t address() const { return first_ + stage_ * kStageBytes; }
  __device__ int lap() const { return lap_; }

  __device__ void advance() {
    if (++stage_ == stages_) stage_ = 0, ++lap_;
  }

 private:
  uint32_t first_;
  ptx::Barrier* barriers_;
  int stages_, stage_ = 0, lap_ = 0;
};

// A crew's weights are kLevels fragments high.
template <typename T, int kLevels>
class Crew {
 public:
  using Sums = float[kLevels * kLevelSums];

  const int warp, tile;
  const int group;  // among the block's

  __device__ Crew(const Plan& plan, int block_warp)
      : warp(block_warp % kCrewWarps),
        tile(block_warp / kCrewWarps / plan.groups),
        group(block_warp / kCrewWarps % plan.groups),
        plan_(plan),
        ring_(plan, tile),
        weights_{(ptx::shared_address(shared_memory()) +
                  group * kLevels * plan.slices * kFragmentBytes) /
                 16} {}

  __device__ static int unit() { return lane_index() % 4 * kUnits; }
  __device__ int row(int i) const { return warp * 16 + i * 8 + lane_index() / 4; }

  // Writes the thread's units of its `i`-th row, in the operand's `index`-th run of 16 columns.
  __device__ void write_operand(std::byte* operand, int index, int i,
                                const Packed<T, kUnits>& values) const {
    const int byte = (index * kGroupUnits + unit()) * sizeof(T);
    *reinterpret_cast<Packed<T, kUnits>*>(operand + place_in_panels(kBulkTileRows, row(i), byte)) =
        Seat<T, kUnits>::rounded(values);
  }

  // Whether it falls to this thread to call its `i`-th row's next token into L2. DRAM serves a
  // whole token much better than each group's 32 bytes of it, so the team's groups divide the rows.
  __device__ bool calls_for(int i, int team_group) const {
    return lane_index() % 4 == 0 && row(i) % (plan_.blocks * plan_.groups) == team_group;
  }

  // Multiplies the next operand that the loader brings.
  __device__ __forceinline__ void multiply(Sums& sums) {
    ptx::Barrier* finished = nullptr;
    ptx::pin(sums);
#pragma unroll 1
    for (int first = 0; first < plan_.slices; first += kStageSlices, ring_.advance()) {
      const Panel operand{ring_.address() / 16};
      const Panel weights = weights_ + first * kLevels * kFragmentBytes;
      ring_.filled().wait(ring_.lap());
      ptx::begin_products();
#pragma unroll
      for (int i = 0; i < kStageSlices; ++i) {
        ptx::multiply_floats_async<T>(sums, operand + i * kSliceBytes, weights + i * kSliceBytes,
                                      first + i);
      }
      ptx::commit_products();
      ptx::wait_for_products<1>();
      if (first > 0 && lane_index() == 0) finished->arrive();
      finished = &ring_.drained();
    }
    ptx::wait_for_products<0>();
    ptx::pin(sums);
    if (lane_index() == 0) finished->arrive();
  }

 private:
  const Plan& plan_;
  Ring ring_;
  Panel weights_;
};

// The whole block calls this. `find(group, level, slice)` gives a fragment's level and slice in the
// workspace, which may lie outside `shape`.
template <int kLevels, typename Find>
__device__ void set_up(const Plan& plan, const Workspace& workspace, FragmentShape shape,
                       Find find) {
  if (threadIdx.x < plan.tiles) {
    for (Ring ring(plan, threadIdx.x); ring.lap() == 0; ring.advance()) {
      ring.filled().init(1);
      ring.drained().init(plan.groups * kCrewWarps);
    }
  }
  const auto* fragments = reinterpret_cast<const uint4*>(workspace.fragments) + lane_index();
  for (int i = warp_index(); i < plan.groups * plan.slices; i += kThreads / kWarpSize) {
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      const auto [down, along] = find(i / plan.slices, level, i % plan.slices);
      const int place =
          place_in_panels(kLevels * kGroupUnits, level * kGroupUnits + lane_index() % kGroupUnits,
                          i * kSliceBytes + lane_index() / kGroupUnits * 16);
      *reinterpret_cast<uint4*>(shared_memory() + place) =
          down < shape.height && along < shape.slices
              ? fragments[(down * shape.slices + along) * kWarpSize]
              : uint4{};
    }
  }
  ptx::publish_to_async_units();
  __syncthreads();
}

__device__ inline void load(const Plan& plan, const Workspace& workspace, int tile, int box,
                            int beats) {
  const auto mail = Mailboxes::for_operands(plan, workspace);
  Ring ring(plan, tile);
  for (int beat = 0; beat < beats; ++beat) {
    const int buffer = mail.buffer_of(tile, box, beat);
    mail.wait_for_senders(buffer, beat);
    ptx::pass_global_writes_to_async_units();
    for (int done = 0; done < plan.operand_mail.bytes; done += kStageBytes, ring.advance()) {
      if (ring.lap() > 0) ring.drained().wait(ring.lap() - 1);
      ring.filled().arrive_expecting(kStageBytes);
      ptx::copy_bulk(ring.address(), mail.contents(buffer) + done, kStageBytes, ring.filled());
    }
  }
}

// The loaders read mailbox `box`. `run_crew` gets the warp's index.
template <typename RunCrew>
__device__ __forceinline__ void run_roles(const Layer& layer, const Plan& plan,
                                          const Workspace& workspace, int box, RunCrew run_crew) {
  const int warp = warp_index();
  if (warp < kCrews * kCrewWarps) {
    ptx::grow_registers<kCrewRegisters>();
    if (warp < plan.groups * plan.tiles * kCrewWarps) run_crew(warp);
  } else {
    ptx::shrink_registers<kLoaderRegisters>();
    const int tile = warp - kCrews * kCrewWarps;
    if (tile < plan.tiles && ptx::elect_one()) {
      load(plan, workspace, tile, box, plan.rounds * layer.steps);
    }
  }
}

template <typename Kernel, typename... Arguments>
void launch(Kernel kernel, const Plan& plan, cudaStream_t stream, const Arguments&... arguments) {
  Launch(dim3(plan.blocks, plan.teams), kThreads, stream)
      .with_shared(plan.shared_bytes())
      .cooperatively()
      .run(kernel, arguments...);
}

}  // namespace highway_ext::rnn::cuda::bulk
