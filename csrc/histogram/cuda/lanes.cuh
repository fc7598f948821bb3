// What the kernels of dense.cu and short_rows.cu share: the work on four samples, and on a row's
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

  __device__ Row(const Job& job, int64_t row, const Bins& bins, bool writes)
      : bins(bins),
        strength(writes ? job.args.strength_of(row) : 1),
        keeps(writes && Quantiles(job.args, row).empty()) {}
};

template <int kRows>
__device__ Row* shared_rows() {
  alignas(Row) __shared__ char storage[kRows * sizeof(Row)];
  return reinterpret_cast<Row*>(storage);
}

// Counts and matches a thread's lanes, each of which stays in one row.
class Placer {
 public:
  template <typename RowOf>
  __device__ __forceinline__ Placer(const Job& job, const Row* rows, RowOf row_of)
      : rows_(rows),
        bins_(job.rule.bins),
        clearance_(NarrowBins::clearance_for(bins_)),
        nodata_(job.args.input.nodata) {
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      row_[i] = row_of(i);
      narrow_[i] = row(i).bins.narrow();
      if (row(i).keeps) narrow_[i].low = NAN;
    }
  }

  // The hardware merges a warp's increments of one shared counter, so equal values do not queue.
  __device__ __forceinline__ void count(const Floats& values, uint32_t present) const {
    Place<float> places[kLanes];
    place(values, present, places);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) atomicAdd(shared_counts() + entry(i, places[i].slot), 1u);
  }

  // `heads` has the first two fields of each ramp, and zeros in the spare slots. The rest are
  // needed only at a jump, and `ramp_at(entry)` returns them.
  template <typename RampAt, typename Lanes>
  __device__ __forceinline__ void match(const MatchArgs& args, const Floats& values,
                                        uint32_t present, const float2* heads, RampAt ramp_at,
                                        Lanes& lanes) const {
    Place<float> places[kLanes];
    place(values, present, places);
    float results[kLanes], uppers[kLanes];
    bool jumps = false, is_unusual = args.adjusts;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const float2 head = heads[entry(i, places[i].slot)];
      results[i] = NarrowRamp::below_top(head.x, uppers[i] = head.y, places[i].share);
      jumps |= NarrowRamp::jumps(head.y);
      is_unusual |= places[i].slot == spare_slot();
    }
#pragma unroll
    for (int i = 0; i < kLanes && jumps; ++i) {
      if (!NarrowRamp::jumps(uppers[i])) continue;
      const int own = entry(i, places[i].slot);
      results[i] = ramp_at(own).at(places[i].share, [&] { return heads[own - 1].x; });
    }
#pragma unroll
    for (int i = 0; i < kLanes && is_unusual; ++i) {
      results[i] = places[i].slot == spare_slot()
                       ? values[i]
                       : finished(args, row(i).strength, values[i], results[i]);
    }
#pragma unroll
    for (int i = 0; i < kLanes; ++i) convert(results[i], lanes[i]);
  }

 private:
  __device__ int spare_slot() const { return bins_ + 3; }
  __device__ const Row& row(int lane) const { return rows_[row_[lane]]; }
  // Returns a slot's place in a table that has a line for each row.
  __device__ int entry(int lane, int slot) const { return row_[lane] * (spare_slot() + 1) + slot; }

  __device__ __forceinline__ void place(const Floats& values, uint32_t present,
                                        Place<float> (&places)[kLanes]) const {
    // This is NarrowBins::find in fewer instructions. The low end goes to the middle of the slot
    // before the first bin, whose ramp is flat. Adding kShift leaves the floor in the low bits.
    constexpr float kShift = 0x1p23F + kFirstBinSlot;
    bool are_sure = present == (1u << kLanes) - 1;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const float above = values[i] - narrow_[i].low;
      const float position = above == 0 ? -0.5F : narrow_[i].position_of(values[i]);
      const float shifted = __fadd_rd(position, kShift);
      places[i] = {__float_as_int(shifted) - __float_as_int(0x1p23F),
                   position - (shifted - kShift)};
      are_sure &= (above >= 0) & (position < static_cast<float>(bins_)) & (values[i] != nodata_) &
                  (fabsf(places[i].share - 0.5F) < clearance_);
    }
    if (are_sure) return;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const float value = values[i];
      const bool takes_part = (present >> i & 1) && value == value && value != nodata_;
      const bool is_in_bin =
          static_cast<uint32_t>(places[i].slot - kFirstBinSlot) < static_cast<uint32_t>(bins_) &&
          fabsf(places[i].share - 0.5F) < clearance_;
      if (!takes_part) {
        places[i] = {spare_slot(), 1};
      } else if (!is_in_bin && value != narrow_[i].low) {
        places[i] = place_with_care(row(i), value, spare_slot());
      }
    }
  }

  static __device__ __noinline__ Place<float> place_with_care(const Row& row, float value,
                                                              int spare) {
    return row.keeps ? Place<float>{spare, 1} : row.bins.place_by_edges(value);
  }

  const Row* rows_;
  int bins_;
  float clearance_, nodata_;
  int row_[kLanes];
  NarrowBins narrow_[kLanes];
};

// The usual reference has as many bins as the input, which do not stand for integers. A block keeps
// its row of that one in shared memory, after the ramps: the summary, and then the table.
HIGHWAY_INLINE bool has_usual_reference(const Job& job) {
  const Reference& reference = job.args.reference;
  return job.has_ramps() && reference.form == Form::kBinned && !reference.whole &&
         reference.length == job.rule.bins + 1;
}

HIGHWAY_INLINE int own_bytes(const Job& job) {
  return shared_bytes(job) + round_up<int>((job.rule.bins + 3) * sizeof(double), sizeof(Floats));
}

__device__ __forceinline__ void stage_reference(const Job& job, int64_t row) {
  if (!has_usual_reference(job)) return;
  const double* summary = Quantiles::summary_of(job.args, row);
  const auto* table = reinterpret_cast<const double*>(Quantiles::table_of(job.args, row));
  for (int i = threadIdx.x; i < job.rule.bins + 3; i += blockDim.x) {
    dynamic_shared<double>(shared_bytes(job))[i] = i < 2 ? summary[i] : table[i - 2];
  }
}

// Out of line, so that the loops over a row's samples keep their registers.
static __device__ __noinline__ void tabulate_any(const Job& job, int64_t row, const Bins& bins) {
  tabulate</*kLevels=*/false>(job, row, bins, shared_counts(), shared_ramps(slot_count(job.rule)));
}

// As `tabulate`, in shared memory. For the usual reference, the compiler drops all other forms.
__device__ __forceinline__ void tabulate_row(const Job& job, int64_t row, const Bins& bins) {
  if (!has_usual_reference(job)) return tabulate_any(job, row, bins);
  const int slots = slot_count(job.rule);
  accumulate_in_place(shared_counts(), slots);
  const double* staged = dynamic_shared<double>(shared_bytes(job));
  const Reference reference{Form::kBinned,     /*wide=*/true, /*whole=*/false,
                            job.rule.bins + 1, staged + 2,    staged};
  make_ramps</*kInline=*/true>(job, row, Quantiles(reference, 0), bins, shared_counts(),
                               shared_ramps(slots));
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
