// What the binned kernels share: their work, their tables, and the step from counts to ramps.
#pragma once

#include "histogram/bins.h"
#include "histogram/cuda/panels.cuh"
#include "histogram/sources.h"

namespace highway_ext::histogram::cuda {

// One launch's work: to match if there is an output, and otherwise to store a tally.
struct Job {
  MatchArgs args;
  BinRule rule;
  Tally tally;

  HIGHWAY_INLINE bool matching() const { return args.output.data != nullptr; }
  HIGHWAY_INLINE bool has_ramps() const { return matching() && !args.split; }
};

// The tables of a chunk of long rows. All but `ramps` start as zeros.
struct Tables {
  bool local;  // whether a block's copy fits in shared memory
  int64_t span;
  unsigned long long* extremes;  // [rows, 2]: the largest complemented key, and the largest key
  uint32_t* counts;              // [rows, slots]
  Ramp* ramps;                   // [rows, slots]

  __device__ Bins bins_of(const BinRule& rule, int64_t row) const {
    return {rule, from_ordered_bits<double>(~extremes[2 * row]),
            from_ordered_bits<double>(extremes[2 * row + 1])};
  }

  __device__ void include(int64_t row, double low, double high) const {
    atomicMax(extremes + 2 * row, ~ordered_bits(low));
    atomicMax(extremes + 2 * row + 1, ordered_bits(high));
  }
};

// A block's shared memory holds a row's counts with one to spare, and then the ramps if the job has
// any.
HIGHWAY_INLINE int count_bytes(int slots) {
  return round_up<int>((slots + 1) * sizeof(uint32_t), alignof(Ramp));
}
__device__ inline uint32_t* shared_counts() { return dynamic_shared<uint32_t>(); }
__device__ inline Ramp* shared_ramps(int slots) { return dynamic_shared<Ramp>(count_bytes(slots)); }

HIGHWAY_INLINE int shared_bytes(const Job& job) {
  const int slots = slot_count(job.rule);
  return count_bytes(slots) + (job.has_ramps() ? slots * static_cast<int>(sizeof(Ramp)) : 0);
}

// Starts a small reference on its way into L1. A search through a table that is in DRAM would take
// longer than all the rest of a short row.
__device__ inline void prefetch_table(const MatchArgs& args, int64_t row) {
  if (!is_in_last_warp()) return;
  constexpr int kSector = 32, kRounds = 4;
  const Reference& reference = args.reference;
  const char* table = Quantiles::table_of(args, row);
  const int64_t bytes = reference.length * (reference.wide ? 8 : 4);
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int at = (round * kWarpSize + threadIdx.x % kWarpSize) * kSector;
    if (at < bytes) ptx::prefetch_l1(table + at);
  }
  ptx::prefetch_l1(Quantiles::summary_of(args, row));
}

// Asserts that a row can be matched, and gives each ramp its top. It synchronises last.
template <typename Maker>
__device__ __forceinline__ void start_ramps(const Job& job, int64_t row, const Maker& maker,
                                            bool empty_reference, const uint32_t* running,
                                            Ramp* ramps) {
  const int last = slot_count(job.rule) - 1;
  if (threadIdx.x == blockDim.x - 1)
    assert_matchable(job.args, row, running[last], empty_reference);
#pragma unroll 1
  for (int slot = threadIdx.x; slot <= last && !job.args.split; slot += blockDim.x) {
    // A ramp is read only for the samples in its slot, and in the next if that is a bin.
    const int reach = slot >= kLowSlot && slot < last - 1 ? slot + 1 : slot;
    const bool unused = running[reach] == (slot > 0 ? running[slot - 1] : 0);
    ramps[slot] = unused ? Ramp{} : maker.ramp_of(slot);
  }
  __syncthreads();
}

// Turns the counts into prefix sums, and makes from those either the row's tally or its ramps. It
// synchronises first, but not last. kLevels says whether the rule may have a slot for each level.
template <bool kLevels>
__device__ __forceinline__ void tabulate(const Job& job, int64_t row, const Bins& bins,
                                         uint32_t* counts, Ramp* ramps) {
  const int last = slot_count(job.rule) - 1;
  accumulate_in_place(counts, last + 1);
  if (!job.matching()) {
    for (int i = threadIdx.x; i <= job.rule.bins; i += blockDim.x) {
      store_tally(job.tally, job.rule, row, i, counts);
    }
    if (threadIdx.x == 0) store_summary(job.tally, job.rule, row, bins, counts);
    return;
  }
  if (kLevels && job.rule.levels) {
    const Mapping mapping(job.args, row);
    if (threadIdx.x == 0) assert_matchable(job.args, row, counts[last], mapping.empty());
    for (int slot = kLowSlot + threadIdx.x; slot < last; slot += blockDim.x) {
      const double value = job.rule.low + (slot - kLowSlot);
      const bool unused = counts[slot] == counts[slot - 1];
      ramps[slot] = Ramp::flat({unused ? 0 : mapping.at(value, counts[slot], counts[last]), 0});
    }
    return;
  }
  const Quantiles quantiles(job.args, row);
  const RampMaker maker(job.args, job.rule, quantiles, counts);
  start_ramps(job, row, maker, quantiles.empty(), counts, ramps);
#pragma unroll 1
  for (int slot = threadIdx.x; slot <= last && !job.args.split; slot += blockDim.x) {
    maker.add_slopes(bins, ramps, slot);
  }
}

// The kernels of dense.cu and resident.cu, for floating samples of up to 32 bits that lie in
// panels.
namespace dense {

// Returns the job's panels, if those kernels can count it.
std::optional<Panels> panels_of(const Job& job, const Context& context);
// Returns whether they can write its results too.
bool can_write(const Job& job);

// Does all of a job whose panels are single rows, with a block for each, if they fit.
bool fits_in_block(const Job& job, const Context& context);
void run_short_rows(const Job& job, const Context& context);
// Does all of one that they can write, with a team of blocks for each row. It returns false, having
// done nothing, if the card cannot hold a row.
bool match_in_teams(const Job& job, const Context& context);

// Fills the tables' extremes and counts.
void count(const Job& job, Panels panels, const Tables& tables, const Context& context);
void write(const Job& job, Panels panels, const Tables& tables, const Context& context);

}  // namespace dense

// Counts or matches rows of 8-bit samples, with a slot for each level.
void run_bytes(const MatchArgs& args, const Tally& tally, const Context& context);

}  // namespace highway_ext::histogram::cuda
