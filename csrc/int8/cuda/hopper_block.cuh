// What a block of the Hopper kernel has: its parameters, its work, and its rings in shared memory.
#pragma once

#include "common/cuda/tma.cuh"
#include "int8/cuda/fragments.cuh"

namespace highway_ext::int8::cuda::hopper {

inline constexpr int kCrewWarps = 4;
inline constexpr int kCrewThreads = kCrewWarps * kWarpSize;

template <int kColumnsOfTile>
struct Config {
  static constexpr int kColumns = kColumnsOfTile;
  static constexpr int kPanels = kColumns / kPanel;
  static constexpr int kCrews = crews_for(kColumns);
  static constexpr int kThreads = (kCrews + 1) * kCrewThreads;
  static constexpr int kFeederRegisters = 32;
  static constexpr int kCrewRegisters = kCrews == kMaxCrews ? 112 : 232;
};

// A part's units, in rounds that are as equal as can be.
struct Rounds {
  int count, fewest, fuller;

  Rounds(int units, int crews)
      : count(ceil_div(units, crews)), fewest(units / count), fuller(units % count) {}

  __device__ int units_in(int round) const { return fewest + (round < fuller); }
  __device__ int busy_for(int crew) const {
    return crew < fewest ? count : crew == fewest ? fuller : 0;
  }
};

struct Params {
  CUtensorMap strips;
  Problem problem;
  HopperPlan plan;
  Divisor pitch, tiles, bundle_tiles;
  Rounds rounds[2];  // of every part but the last, and of the last
  int output_rows;   // of all images
  bool pads;         // whether any tap falls outside the input
};

template <typename C>
using Sums = int[C::kPanels * kFragmentSums];

#if HIGHWAY_HAS_HOPPER

struct Slot {
  ptx::Barrier full, free;
};

// Dynamic shared memory holds this, the weights' slots, and for each crew its strips and residual.
struct Shared {
  Slot weights[kMaxWeightSlots];
  Slot strips[kMaxCrews][kMaxStripSlots];
  Term terms[kMaxColumns];
  Constants constants;
};
static_assert(sizeof(Shared) <= kFixedBytes);

__device__ inline Slot& slot_at(uint32_t address) { return *ptx::shared_pointer<Slot>(address); }

// One reader's or writer's place in a ring. Addresses are in shared memory, and those of the data
// count pieces, as a wgmma's do.
class Ring {
 public:
  __device__ Ring(Slot* slots, int size, uint32_t memory, int slot_bytes)
      : first_slot_(ptx::kept_uniform(ptx::shared_address(slots))),
        end_slot_(ptx::kept_uniform(first_slot_ + size * sizeof(Slot))),
        first_data_(ptx::kept_uniform(memory / kPiece)),
        slot_pieces_(ptx::kept_uniform(slot_bytes / kPiece)) {}

  __device__ uint32_t slot() const { return slot_; }
  __device__ uint32_t data() const { return data_; }
  __device__ void wait_until_full() const { slot_at(slot_).full.wait(lap_); }

  __device__ void advance() {
    slot_ += sizeof(Slot);
    data_ += slot_pieces_;
    if (slot_ == end_slot_) slot_ = first_slot_, data_ = first_data_, lap_ ^= 1;
  }

  // Waits for the last lap's readers. Returns the barrier, which now expects this many bytes.
  __device__ ptx::Barrier& claim(int bytes) const {
    slot_at(slot_).free.wait(lap_ ^ 1);
    slot_at(slot_).full.arrive_expecting(bytes);
    return slot_at(slot_).full;
  }

 private:
  uint32_t first_slot_, end_slot_, first_data_, slot_pieces_;
  uint32_t slot_ = first_slot_, data_ = first_data_, lap_ = 0;
};

__device__ inline void release(uint32_t slot) {
  if (ptx::elect_one()) slot_at(slot).free.arrive();
}

// A block's tile and part.
template <typename C>
struct Work {
  int bundle, first_row, rows, first_unit;
  Rounds rounds;

  __device__ static Work of_block(const Params& params) {
    const auto [part, tile] = params.tiles.divide(blockIdx.x);
    const auto [bundle, place] = params.bundle_tiles.divide(tile);
    const int first_row = place * C::kColumns;
    return {bundle, first_row, min(C::kColumns, params.problem.layout.rows - first_row),
            part * params.plan.part_units, params.rounds[part == params.plan.parts - 1]};
  }
};

struct Rings {
  Ring weights, strips;
  uint32_t residual;
};

template <typename C>
__device__ Rings rings_of(const Params& params, Shared& shared, int crew) {
  const HopperPlan& plan = params.plan;
  const uint32_t start = ptx::shared_address(&shared) + kFixedBytes;
  const int step_bytes = C::kColumns * params.problem.layout.chunk;
  const int strips_bytes = plan.strip_slots * plan.strip_bytes;
  const uint32_t own =
      start + plan.weight_slots * step_bytes + crew * (strips_bytes + plan.residual_bytes);
  return {{shared.weights, plan.weight_slots, start, step_bytes},
          {shared.strips[crew], plan.strip_slots, own, plan.strip_bytes},
          own + strips_bytes};
}

#endif  // HIGHWAY_HAS_HOPPER

}  // namespace highway_ext::int8::cuda::hopper
