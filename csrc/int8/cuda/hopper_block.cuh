// A Hopper block's parameters, its share of the work, and its ring buffers in shared memory.
#pragma once

#include "common/cuda/tma.cuh"
#include "int8/cuda/stores.cuh"

namespace highway_ext::int8::cuda::hopper {

template <int kColumnsOfTile, bool kIsPacked>
struct Config {
  static constexpr bool kPacked = kIsPacked;  // whether it has the packed epilogue
  static constexpr int kColumns = kColumnsOfTile;
  static constexpr int kPanels = kColumns / kPanel;
  static constexpr int kConsumers = consumers_for(kColumns);
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroupThreads;
  static constexpr int kProducerRegisters = 32;
  static constexpr int kConsumerRegisters = kConsumers == kMaxConsumers ? 112 : 232;
};

// Divides a part's M tiles into rounds whose sizes differ by at most one.
struct Rounds {
  int count, fewest, fuller;

  Rounds(int m_tiles, int warpgroups)
      : count(ceil_div(m_tiles, warpgroups)), fewest(m_tiles / count), fuller(m_tiles % count) {}

  __device__ int m_tiles_in(int round) const { return fewest + (round < fuller); }
  __device__ int busy_for(int warpgroup) const {
    return warpgroup < fewest ? count : warpgroup == fewest ? fuller : 0;
  }
};

struct Params {
  CUtensorMap strips;
  Problem problem;
  HopperPlan plan;
  Divisor pitch, n_tiles, merged_tiles, classes_across;
  Rounds rounds[2];  // of every part but the last, and of the last
  int output_rows;   // of all images
  bool prefetches;   // whether the epilogue loads from global memory
};

template <typename C>
using Sums = int[C::kPanels * kFragmentSums];

#if HIGHWAY_HAS_HOPPER

struct Slot {
  ptx::Mbarrier full, empty;
};

// Dynamic shared memory holds this struct, the N tile's tables, the offsets of each border class,
// the weights' slots, and then each consumer's strips and residual.
struct Shared {
  Slot weights[kMaxWeightSlots];
  Slot strips[kMaxConsumers][kMaxStripSlots];
  Constants constants;

  __device__ uint32_t* tables() {
    return reinterpret_cast<uint32_t*>(this) + kBarrierBytes / sizeof(uint32_t);
  }
};
static_assert(sizeof(Shared) <= kBarrierBytes);

__device__ inline Slot& slot_at(uint32_t address) { return *ptx::cvta_from_shared<Slot>(address); }

// A producer's or a consumer's position in a ring buffer. Addresses are in shared memory. Those of
// the data are in units of 16 bytes, as in a wgmma descriptor.
class Ring {
 public:
  __device__ Ring(Slot* slots, int size, uint32_t memory, int slot_bytes)
      : first_slot_(ptx::warp_uniform(ptx::cvta_to_shared(slots))),
        end_slot_(ptx::warp_uniform(first_slot_ + size * sizeof(Slot))),
        first_data_(ptx::warp_uniform(memory / kVectorBytes)),
        slot_vectors_(ptx::warp_uniform(slot_bytes / kVectorBytes)) {}

  __device__ uint32_t slot() const { return slot_; }
  __device__ uint32_t data() const { return data_; }
  __device__ void wait_until_full() const { slot_at(slot_).full.wait(phase_); }

  __device__ void advance() {
    slot_ += sizeof(Slot);
    data_ += slot_vectors_;
    if (slot_ == end_slot_) slot_ = first_slot_, data_ = first_data_, phase_ ^= 1;
  }

  // Waits until the slot is empty. Returns its `full` barrier, which now expects this many bytes.
  __device__ ptx::Mbarrier& acquire(int bytes) const {
    slot_at(slot_).empty.wait(phase_ ^ 1);
    slot_at(slot_).full.arrive_expect_tx(bytes);
    return slot_at(slot_).full;
  }

 private:
  uint32_t first_slot_, end_slot_, first_data_, slot_vectors_;
  uint32_t slot_ = first_slot_, data_ = first_data_, phase_ = 0;
};

__device__ inline void release(uint32_t slot) {
  if (ptx::elect_sync()) slot_at(slot).empty.arrive();
}

// A block's N tile, and its part of the M tiles.
template <typename C>
struct Work {
  int merged_group, first_row, rows, first_m_tile;
  Rounds rounds;

  __device__ static Work of_block(const Params& params) {
    const auto [part, n_tile] = params.n_tiles.divide(blockIdx.x);
    const auto [merged_group, place] = params.merged_tiles.divide(n_tile);
    const int first_row = place * C::kColumns;
    return {merged_group, first_row, min(C::kColumns, params.problem.layout.rows - first_row),
            part * params.plan.part_m_tiles, params.rounds[part == params.plan.parts - 1]};
  }
};

struct Rings {
  Ring weights, strips;
  uint32_t residual;
};

template <typename C>
__device__ Rings rings_of(const Params& params, Shared& shared, int warpgroup) {
  const HopperPlan& plan = params.plan;
  const uint32_t start = ptx::cvta_to_shared(&shared) + plan.fixed_bytes;
  const int step_bytes = C::kColumns * params.problem.layout.chunk;
  const int strips_bytes = plan.strip_slots * plan.strip_bytes;
  const uint32_t own =
      start + plan.weight_slots * step_bytes + warpgroup * (strips_bytes + plan.residual_bytes);
  return {{shared.weights, plan.weight_slots, start, step_bytes},
          {shared.strips[warpgroup], plan.strip_slots, own, plan.strip_bytes},
          own + strips_bytes};
}

#endif  // HIGHWAY_HAS_HOPPER

}  // namespace highway_ext::int8::cuda::hopper
