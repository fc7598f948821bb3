// What the kernels of dense.cu and resident.cu share: the work on four samples, and on a row's
// tables. A sample that takes no part is counted in a spare slot, which saves a branch.
#pragma once

#include "histogram/cuda/tabulate.cuh"

namespace highway_ext::histogram::cuda::dense {

inline constexpr int kSlotThreads = 288;  // one for each slot of the usual 256 bins

using Floats = Vector<float, kLanes>;

template <typename T>
__device__ __forceinline__ Floats values_of(const Vector<T, kLanes>& lanes) {
  Floats values;
#pragma unroll
  for (int i = 0; i < kLanes; ++i) values[i] = value_of(lanes[i]);
  return values;
}

// What a block knows about a row of its panel.
struct Row {
  Bins bins;
  float strength;
  bool keeps;  // whether it stays as it is

  __device__ void prepare_to_write(const Job& job, int64_t row) {
    strength = job.args.strength_of(row), keeps = Quantiles(job.args, row).empty();
  }
};

__device__ __forceinline__ void include_sample(Extremes<float>& extremes, float value,
                                               float nodata) {
  if (is_finite(value) && value != nodata) extremes.include({value, value});
}

template <int kRows>
__device__ Row* shared_rows() {
  alignas(Row) __shared__ char storage[kRows * sizeof(Row)];
  return reinterpret_cast<Row*>(storage);
}

// Counts a thread's lanes, or with kWrites matches them. Each lane stays in one row.
template <typename T, bool kWrites>
class Placer {
  using Lanes = Vector<T, kLanes>;
  using Places = Vector<Place<float>, kLanes>;

 public:
  template <typename RowOf>
  __device__ __forceinline__ Placer(const Job& job, const Row* rows, RowOf row_of)
      : rows_(rows),
        bins_(job.rule.bins),
        clearance_(NarrowBins::clearance_for(bins_)),
        nodata_(job.args.input.nodata),
        may_stray_(job.rule.given || nodata_ == nodata_) {
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      row_[i] = row_of(i);
      narrow_[i] = row(i).bins.narrow();
      highs_[i] = row(i).bins.high() > row(i).bins.low() ? row(i).bins.high() : NAN;
      if (kWrites && row(i).keeps) narrow_[i].low = NAN;
    }
  }

  __device__ __forceinline__ void count(const Lanes& lanes) const {
    Places places;
    place(values_of(lanes), places);
    count_at(places);
  }

  // `heads` has the first two fields of each ramp, and no jump in the spare slots. The rest are
  // needed only at a jump, and `ramp_at(entry)` returns them.
  template <typename RampAt>
  __device__ __forceinline__ void match(const MatchArgs& args, const float2* heads, RampAt ramp_at,
                                        Lanes& lanes) const {
    const Floats values = values_of(lanes);
    Places places;
    const bool were_sure = place(values, places);
    Floats results = on_ramps(places, heads, ramp_at);
    if (args.adjusts) {
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        results[i] = finished(args, row(i).strength, values[i], results[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      if (!were_sure && places[i].slot == spare_slot(bins_)) results[i] = values[i];
      convert(results[i], lanes[i]);
    }
  }

  // The two below are shorter, for a caller that remembers which vectors were sure. They need
  // samples that cannot stray, and results that do not depend on the samples themselves. The high
  // end goes through the spare slot, whose head must be flat at the top of the last bin.
  __device__ bool may_stray() const { return may_stray_; }

  // Counts the lanes only if they are all sure. Floats are then replaced by their positions.
  __device__ __forceinline__ bool count_if_sure(Lanes& kept) const {
    const Floats values = values_of(Lanes(kept));
    Floats positions, counted;
    const bool are_sure = find(values, positions);
    counted = positions;
    if (!are_sure) {
      bool are_clear = true;
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        if (is_high(i, values[i])) counted[i] = bins_ - 0.5F, positions[i] = spare_position();
        are_clear &= NarrowBins::is_clear_of_edges(counted[i]);
      }
      if (!are_clear) return false;
    }
    count_at(places_at(counted));
    if constexpr (std::is_same_v<T, float>) kept = positions;
    return true;
  }

  template <typename RampAt>
  __device__ __forceinline__ void match_sure(const float2* heads, RampAt ramp_at,
                                             Lanes& lanes) const {
    const Floats values = values_of(lanes);
    Floats positions = values;
    if constexpr (!std::is_same_v<T, float>) {
      find(values, positions);
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        if (is_high(i, values[i])) positions[i] = spare_position();
      }
    }
    const Floats results = on_ramps(places_at(positions), heads, ramp_at);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) convert(results[i], lanes[i]);
  }

 private:
  __device__ static int spare_slot(int bins) { return bins + 3; }
  __device__ float spare_position() const { return spare_slot(bins_) - kFirstBinSlot + 0.5F; }
  __device__ bool is_high(int lane, float value) const { return value == highs_[lane]; }
  __device__ const Row& row(int lane) const { return rows_[row_[lane]]; }
  // Returns a slot's place in a table that has a line for each row.
  __device__ int entry(int lane, int slot) const {
    return row_[lane] * (spare_slot(bins_) + 1) + slot;
  }

  __device__ __forceinline__ bool find(const Floats& values, Floats& positions) const {
    bool are_sure = true;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      are_sure &=
          narrow_[i].template find<sizeof(T) == 2>(values[i], bins_, clearance_, positions[i]);
    }
    return are_sure;
  }

  __device__ __forceinline__ static Places places_at(const Floats& positions) {
    Places places;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) places[i] = NarrowBins::place_at(positions[i]);
    return places;
  }

  // The hardware merges a warp's increments of one shared counter, so equal values do not queue.
  __device__ __forceinline__ void count_at(const Places& places) const {
#pragma unroll
    for (int i = 0; i < kLanes; ++i) atomicAdd(shared_counts() + entry(i, places[i].slot), 1u);
  }

  template <typename RampAt>
  __device__ __forceinline__ Floats on_ramps(const Places& places, const float2* heads,
                                             RampAt ramp_at) const {
    Floats results, uppers;
    uint32_t signs = 0;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const float2 head = heads[entry(i, places[i].slot)];
      results[i] = NarrowRamp::below_top(head.x, uppers[i] = head.y, places[i].share);
      signs |= __float_as_uint(head.y);
    }
    if (!NarrowRamp::jumps(__uint_as_float(signs))) return results;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const int own = entry(i, places[i].slot);
      if (!NarrowRamp::jumps(uppers[i])) continue;
      const NarrowRamp& ramp = ramp_at(own);
      const float early = ramp.above_foot(heads[own - 1].x, places[i].share);
      results[i] = places[i].share >= ramp.cut ? results[i] : early;
    }
    return results;
  }

  // Returns whether the quick way placed every lane.
  __device__ __forceinline__ bool place(const Floats& values, Places& places) const {
    Floats positions;
    bool are_sure = find(values, positions);
    places = places_at(positions);
    if (are_sure && !may_stray_) return true;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      are_sure &= narrow_[i].may_cover(values[i], bins_) & (values[i] != nodata_);
    }
    if (are_sure) return true;
    places = place_with_care(rows_, row_, values, bins_, nodata_);
    return false;
  }

  // One call for all the lanes keeps the quick way short.
  static __device__ __noinline__ Places place_with_care(const Row* rows, Vector<int, kLanes> row_of,
                                                        Floats values, int bins, float nodata) {
    __builtin_assume(__isShared(rows));
    Places places;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const Row& row = rows[row_of[i]];
      const NarrowBins& narrow = row.bins.narrow();
      const float value = values[i];
      float position;
      const bool is_sure =
          narrow.find</*kCoarse=*/true>(value, bins, NarrowBins::clearance_for(bins), position) &
          narrow.may_cover(value, bins);
      places[i] = NarrowBins::place_at(position);
      if (value != value || value == nodata || (kWrites && row.keeps)) {
        places[i] = {spare_slot(bins), 1};
      } else if (!is_sure) {
        places[i] = place_by_edges(row, value);
      }
    }
    return places;
  }

  static __device__ __noinline__ Place<float> place_by_edges(const Row& row, float value) {
    return row.bins.place_by_edges(value);
  }

  const Row* rows_;
  int bins_;
  float clearance_, nodata_;
  bool may_stray_;  // whether a finite sample may lie outside the range, or take no part
  Vector<int, kLanes> row_;
  NarrowBins narrow_[kLanes];
  float highs_[kLanes];
};

// The usual reference has as many bins as the input, which do not stand for integers. A block keeps
// its row of that one in shared memory, after the ramps: the summary, and then the table. After
// that comes a queue of slots.
HIGHWAY_INLINE bool has_usual_reference(const Job& job) {
  const Reference& reference = job.args.reference;
  return job.has_ramps() && reference.form == Form::kBinned && !reference.whole &&
         reference.length == job.rule.bins + 1;
}

HIGHWAY_INLINE int queue_offset(const Job& job) {
  return shared_bytes(job) + (job.rule.bins + 3) * sizeof(double);
}

HIGHWAY_INLINE int own_bytes(const Job& job) {
  const uint32_t bytes = queue_offset(job) + slot_count(job.rule) * sizeof(uint16_t);
  return round_up(bytes, sizeof(Floats));
}

// One warp calls this.
__device__ __forceinline__ void stage_reference(const Job& job, int64_t row) {
  if (!has_usual_reference(job)) return;
  const int lane = threadIdx.x % kWarpSize;
  const auto* table = reinterpret_cast<const double*>(Quantiles::table_of(job.args, row));
  double* staged = dynamic_shared<double>(shared_bytes(job));
  const double end = Quantiles::summary_of(job.args, row)[lane % 2];
  constexpr int kInFlight = kSlotThreads / kWarpSize;
#pragma unroll 1
  for (int first = lane; first <= job.rule.bins; first += kSlotThreads) {
    double loaded[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kWarpSize <= job.rule.bins) loaded[i] = table[first + i * kWarpSize];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kWarpSize <= job.rule.bins) staged[2 + first + i * kWarpSize] = loaded[i];
    }
  }
  if (lane < 2) staged[lane] = end;
}

// Out of line, so that the loops over a row's samples keep their registers.
static __device__ __noinline__ void tabulate_any(const Job& job, int64_t row, const Bins& bins) {
  tabulate</*kLevels=*/false>(job, row, bins, shared_counts(), shared_ramps(slot_count(job.rule)));
}

// As `tabulate`, in shared memory. It calls made(slot, narrow ramp) for any ramps. For the usual
// reference, the compiler drops all other forms.
template <typename Made>
__device__ __forceinline__ void tabulate_row(const Job& job, int64_t row, const Bins& bins,
                                             Made made) {
  const int slots = slot_count(job.rule);
  Ramp* const ramps = shared_ramps(slots);
  __shared__ uint32_t queued;
  if (threadIdx.x == 0) queued = 0;
  if (!has_usual_reference(job)) {
    tabulate_any(job, row, bins);
#pragma unroll 1
    for (int slot = threadIdx.x; slot < slots && job.has_ramps(); slot += blockDim.x) {
      made(slot, ramps[slot].narrow);  // Each thread has made its own.
    }
    return;
  }
  accumulate_in_place(shared_counts(), slots);
  const double* staged = dynamic_shared<double>(shared_bytes(job));
  const Reference reference{Form::kBinned,     /*wide=*/true, /*whole=*/false,
                            job.rule.bins + 1, staged + 2,    staged};
  const Quantiles quantiles(reference, 0);
  const RampMaker</*kInline=*/true> maker(job.args, job.rule, quantiles, shared_counts());
  start_ramps(job, row, maker, quantiles.empty(), shared_counts(), ramps);

  // The few ramps that jump would hold up most rounds, so they wait and are then done side by side.
  // A block with a thread for each slot has only one round.
  uint16_t* const queue = dynamic_shared<uint16_t>(queue_offset(job));
  const bool queues = blockDim.x < slots;
  bool waits = false;
#pragma unroll 1
  for (int slot = threadIdx.x; slot < slots && queues; slot += blockDim.x) {
    if (maker.add_slopes</*kJumps=*/false>(bins, ramps, slot)) {
      made(slot, ramps[slot].narrow);
    } else {
      queue[atomicAdd(&queued, 1u)] = slot, waits = true;
    }
  }
  if (queues && !__syncthreads_or(waits)) return;
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < (queues ? queued : slots); i += blockDim.x) {
    const int slot = queues ? queue[i] : i;
    maker.add_slopes(bins, ramps, slot);
    made(slot, ramps[slot].narrow);
  }
}

// Calls `function` with a value of the samples' type.
template <typename Function>
void dispatch_type(const Job& job, Function function) {
  const Element type = job.args.input.values.type;
  type == Element::kFloat16    ? function(Half{})
  : type == Element::kBFloat16 ? function(BFloat16{})
                               : function(float{});
}

HIGHWAY_INLINE int head_bytes(const Job& job) {
  return (slot_count(job.rule) + 1) * sizeof(float2);
}

}  // namespace highway_ext::histogram::cuda::dense
