// The binned mode's kernels for floating samples that lie in panels, with no mask.
//
// They take the same four steps as binned.cu's, and give the same bits. But a sample costs about
// forty instructions in all, none in float64, so that memory sets the speed. A sample that takes no
// part is counted in a spare slot, which saves a branch.
#include "histogram/cuda/tabulate.cuh"

namespace highway_ext::histogram::cuda::dense {
namespace {

constexpr int kThreads = 256;
constexpr int kShortThreads = 288;  // one for each slot of the usual 256 bins
constexpr int kInFlight = 4;
constexpr int kTableBytes = 40 << 10;  // the most that a block's tables may take
constexpr int64_t kFewestSamples = 256;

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

template <typename T>
__device__ __forceinline__ void find_extremes(const PanelWalk<T>& walk, float nodata,
                                              Extremes<float> (&extremes)[kLanes]) {
  walk.template each<kInFlight, false>(nullptr, [&](const auto& lanes, uint32_t present) {
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const float value = value_of(lanes[i]);
      if (!(present >> i & 1) || !is_finite(value) || value == nodata) continue;
      extremes[i] = {fminf(extremes[i].low, value), fmaxf(extremes[i].high, value)};
    }
  });
}

// Finds the slots of a thread's lanes. With kSingle, the panel is one row.
template <bool kSingle>
class Placer {
 public:
  template <typename T>
  __device__ Placer(const Job& job, const PanelWalk<T>& walk, const Row* rows)
      : rows_(rows),
        bins_(job.rule.bins),
        clearance_(NarrowBins::clearance_for(bins_)),
        nodata_(job.args.input.nodata) {
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      row_[i] = kSingle ? 0 : walk.row_of(i);
      narrow_[i] = row(i).keeps ? NarrowBins{NAN, NAN} : row(i).bins.narrow();
    }
  }

  __device__ int spare_slot() const { return bins_ + 3; }
  __device__ int row_number(int lane) const { return row_[lane]; }
  __device__ const Row& row(int lane) const { return rows_[row_[lane]]; }
  // Returns a slot's place in a table that has a line for each row.
  __device__ int entry(int lane, int slot) const { return row_[lane] * (spare_slot() + 1) + slot; }

  template <typename Lanes>
  __device__ __forceinline__ void place(const Lanes& lanes, uint32_t present,
                                        Place<float> (&places)[kLanes]) const {
    bool sure[kLanes], all_sure = true;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const float value = value_of(lanes[i]);
      sure[i] = narrow_[i].find(value, bins_, clearance_, places[i]) & (value != nodata_) &
                (present >> i & 1);
      all_sure &= sure[i];
    }
    if (all_sure) return;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      if (sure[i]) continue;
      const float value = value_of(lanes[i]);
      const bool takes_part = (present >> i & 1) && value == value && value != nodata_;
      places[i] =
          takes_part ? place_with_care(row(i), value, spare_slot()) : Place<float>{spare_slot(), 1};
    }
  }

 private:
  static __device__ __noinline__ Place<float> place_with_care(const Row& row, float value,
                                                              int spare) {
    return row.keeps ? Place<float>{spare, 1} : row.bins.place_with_care(value);
  }

  const Row* rows_;
  int bins_;
  float clearance_, nodata_;
  int row_[kLanes];
  NarrowBins narrow_[kLanes];
};

// The hardware merges a warp's increments of one shared counter, so equal values do not queue.
template <typename T, bool kSingle>
__device__ __forceinline__ void count_lanes(const PanelWalk<T>& walk,
                                            const Placer<kSingle>& placer) {
  walk.template each<kInFlight, false>(nullptr, [&](const auto& lanes, uint32_t present) {
    Place<float> places[kLanes];
    placer.place(lanes, present, places);
#pragma unroll
    for (int i = 0; i < kLanes; ++i)
      atomicAdd(shared_counts() + placer.entry(i, places[i].slot), 1u);
  });
}

// `heads` has the first two fields of each ramp, and zeros in the spare slots. The rest are needed
// only at a jump, and `ramp_at(row, slot)` returns them.
template <typename T, bool kSingle, typename RampAt>
__device__ __forceinline__ void write_lanes(const Job& job, const PanelWalk<T>& walk,
                                            const Placer<kSingle>& placer, const float2* heads,
                                            RampAt ramp_at) {
  walk.template each<kInFlight, true>(job.args.output.data, [&](auto& lanes, uint32_t present) {
    Place<float> places[kLanes];
    placer.place(lanes, present, places);
    float results[kLanes];
    bool rare = job.args.adjusts;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const float2 head = heads[placer.entry(i, places[i].slot)];
      results[i] = NarrowRamp::below_top(head.x, head.y, places[i].share);
      rare |= NarrowRamp::jumps(head.y) | (places[i].slot == placer.spare_slot());
    }
#pragma unroll
    for (int i = 0; i < kLanes && rare; ++i) {
      const auto [slot, share] = places[i];
      const int row = placer.row_number(i);
      const float value = value_of(lanes[i]);
      if (NarrowRamp::jumps(heads[placer.entry(i, slot)].y)) {
        results[i] = ramp_at(row, slot).at(
            share, [&, slot = slot] { return heads[placer.entry(i, slot - 1)].x; });
      }
      results[i] = slot == placer.spare_slot()
                       ? value
                       : finished(job.args, placer.row(i).strength, value, results[i]);
    }
#pragma unroll
    for (int i = 0; i < kLanes; ++i) convert(results[i], lanes[i]);
  });
}

// Out of line, so that the loops over a row's samples keep their registers.
__device__ __noinline__ void tabulate_in_shared(const Job& job, int64_t row, const Bins& bins) {
  tabulate</*kLevels=*/false>(job, row, bins, shared_counts(), shared_ramps(slot_count(job.rule)));
}

// The second and third passes find the row in cache.
template <typename T>
__global__ void __launch_bounds__(kShortThreads, 4)
    histogram_dense_rows(const HIGHWAY_GRID_CONSTANT Job job,
                         const HIGHWAY_GRID_CONSTANT Panels panels) {
  const int row = blockIdx.x, slots = slot_count(job.rule);
  Row* const own = shared_rows<1>();
  const auto walk = [&] { return PanelWalk<T>(job.args.input, panels, row, 0); };
  if (job.matching()) prefetch_table(job.args, row);
  for (int slot = threadIdx.x; slot <= slots; slot += blockDim.x) shared_counts()[slot] = 0;
  Extremes<float> extremes[kLanes];
  if (!job.rule.given) find_extremes(walk(), job.args.input.nodata, extremes);
#pragma unroll
  for (int i = 1; i < kLanes; ++i) extremes[0].include(extremes[i]);
  merge_in_block(extremes[0]);
  if (threadIdx.x == 0)
    new (own) Row(job, row, {job.rule, extremes[0].low, extremes[0].high}, false);
  __syncthreads();
  count_lanes(walk(), Placer<true>(job, walk(), own));
  tabulate_in_shared(job, row, own->bins);
  if (!job.matching()) return;

  const Ramp* ramps = shared_ramps(slots);
  float2* heads = dynamic_shared<float2>(shared_bytes(job));
  for (int slot = threadIdx.x; slot <= slots; slot += blockDim.x) {  // Each has made its own ramps.
    heads[slot] =
        slot < slots ? float2{ramps[slot].narrow.top, ramps[slot].narrow.upper} : float2{};
  }
  if (threadIdx.x == blockDim.x - 1) {
    own->strength = job.args.strength_of(row), own->keeps = Quantiles(job.args, row).empty();
  }
  __syncthreads();
  write_lanes(job, walk(), Placer<true>(job, walk(), own), heads,
              [&](int, int slot) { return ramps[slot].narrow; });
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    histogram_dense_extremes(const HIGHWAY_GRID_CONSTANT Samples samples,
                             const HIGHWAY_GRID_CONSTANT Panels panels, Tables tables) {
  __shared__ uint32_t keys[2 * kMaxPanelRows];  // as Tables::extremes
  if (threadIdx.x < 2 * kMaxPanelRows) keys[threadIdx.x] = ordered_bits(-INFINITY);
  const PanelWalk<T> walk(samples, panels, blockIdx.x, blockIdx.y);
  Extremes<float> extremes[kLanes];
  find_extremes(walk, samples.nodata, extremes);
  __syncthreads();
  // Threads that are this far apart have the same rows in their lanes, if a warp has any such.
  const int period = max(panels.rows / kLanes, 1);
  const bool repeats = (panels.rows & (panels.rows - 1)) == 0;
#pragma unroll
  for (int i = 0; i < kLanes; ++i) {
    for (int distance = period; repeats && distance < kWarpSize; distance *= 2) {
      extremes[i].include({__shfl_xor_sync(~0u, extremes[i].low, distance),
                           __shfl_xor_sync(~0u, extremes[i].high, distance)});
    }
    if (repeats && threadIdx.x % kWarpSize >= period) continue;
    atomicMax(keys + 2 * walk.row_of(i), ~ordered_bits(extremes[i].low));
    atomicMax(keys + 2 * walk.row_of(i) + 1, ordered_bits(extremes[i].high));
  }
  __syncthreads();
  if (threadIdx.x >= panels.rows) return;
  tables.include(int64_t{blockIdx.x} * panels.rows + threadIdx.x,
                 from_ordered_bits<float>(~keys[2 * threadIdx.x]),
                 from_ordered_bits<float>(keys[2 * threadIdx.x + 1]));
}

// Its blocks go in the opposite order to those before and after, so each pass starts in L2.
template <typename T>
__global__ void __launch_bounds__(kThreads, 4)
    histogram_dense_count(const HIGHWAY_GRID_CONSTANT Job job,
                          const HIGHWAY_GRID_CONSTANT Panels panels, Tables tables) {
  const int panel = gridDim.x - 1 - blockIdx.x, slots = slot_count(job.rule);
  const int64_t first_row = int64_t{panel} * panels.rows;
  Row* const rows = shared_rows<kMaxPanelRows>();
  if (threadIdx.x < panels.rows) {
    const int64_t row = first_row + threadIdx.x;
    new (rows + threadIdx.x) Row(job, row, tables.bins_of(job.rule, row), /*writes=*/false);
  }
  for (int i = threadIdx.x; i < panels.rows * (slots + 1); i += kThreads) shared_counts()[i] = 0;
  __syncthreads();
  const PanelWalk<T> walk(job.args.input, panels, panel, gridDim.y - 1 - blockIdx.y);
  count_lanes(walk, Placer<false>(job, walk, rows));
  __syncthreads();
  for (int row = 0; row < panels.rows; ++row) {
    for (int slot = threadIdx.x; slot < slots; slot += kThreads) {
      const uint32_t count = shared_counts()[row * (slots + 1) + slot];
      if (count != 0) atomicAdd(tables.counts + (first_row + row) * slots + slot, count);
    }
  }
}

// `narrow` is [rows, slots + 1], with zeros in the spare slots.
__global__ void __launch_bounds__(kShortThreads, 4)
    histogram_dense_tabulate(const HIGHWAY_GRID_CONSTANT Job job, Tables tables,
                             NarrowRamp* narrow) {
  const int64_t row = blockIdx.x;
  const int slots = slot_count(job.rule);
  Row* const own = shared_rows<1>();
  prefetch_table(job.args, row);
  if (threadIdx.x == 0) new (own) Row(job, row, tables.bins_of(job.rule, row), /*writes=*/false);
  for (int slot = threadIdx.x; slot < slots; slot += blockDim.x) {
    shared_counts()[slot] = tables.counts[row * slots + slot];
  }
  tabulate_in_shared(job, row, own->bins);
  for (int slot = threadIdx.x; slot <= slots; slot += blockDim.x) {
    narrow[row * (slots + 1) + slot] =
        slot < slots ? shared_ramps(slots)[slot].narrow : NarrowRamp{};
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 4)
    histogram_dense_write(const HIGHWAY_GRID_CONSTANT Job job,
                          const HIGHWAY_GRID_CONSTANT Panels panels, Tables tables,
                          const NarrowRamp* narrow) {
  const int line = slot_count(job.rule) + 1;
  const int64_t first_row = int64_t{blockIdx.x} * panels.rows;
  Row* const rows = shared_rows<kMaxPanelRows>();
  if (threadIdx.x < panels.rows) {
    const int64_t row = first_row + threadIdx.x;
    new (rows + threadIdx.x) Row(job, row, tables.bins_of(job.rule, row), /*writes=*/true);
  }
  narrow += first_row * line;
  float2* heads = dynamic_shared<float2>();
#pragma unroll 4
  for (int i = threadIdx.x; i < panels.rows * line; i += kThreads) {
    heads[i] = {narrow[i].top, narrow[i].upper};
  }
  __syncthreads();
  const PanelWalk<T> walk(job.args.input, panels, blockIdx.x, blockIdx.y);
  write_lanes(job, walk, Placer<false>(job, walk, rows), heads,
              [&](int row, int slot) { return narrow[row * line + slot]; });
}

// Calls `function` with a value of the samples' type.
template <typename Function>
void dispatch_type(const Job& job, Function function) {
  const Element type = job.args.input.values.type;
  type == Element::kFloat16    ? function(Half{})
  : type == Element::kBFloat16 ? function(BFloat16{})
                               : function(float{});
}

int head_bytes(const Job& job) { return (slot_count(job.rule) + 1) * sizeof(float2); }

// With rows to spare, small blocks let one row's waits overlap another's work.
int threads_for_each_row(const Job& job, const Context& context) {
  return job.args.input.rows > 16 * context.device.multiprocessors ? KNOB("MANY", kShortThreads / 3)
                                                                   : KNOB("FEW", kShortThreads);
}

// A block's span must be long enough to repay its tables.
dim3 cut(Panels& panels, const Job& job, const Context& context) {
  return panels.cut(job.args.input, KNOB("BLOCKS", 8) * context.device.multiprocessors,
                    KNOB("FEWEST", 8) + panels.rows / 2);
}

}  // namespace

std::optional<Panels> panels_of(const Job& job, const Context& context) {
  const Samples& input = job.args.input;
  const bool suits = input.values.type <= Element::kFloat32 && input.count >= kFewestSamples &&
                     !context.cramped && job.rule.bins <= kTableBytes &&
                     shared_bytes(job) + head_bytes(job) <= kTableBytes + (2 << 10);
  return suits ? Panels::of(input, kTableBytes / head_bytes(job), kThreads) : std::nullopt;
}

bool can_write(const Job& job) {
  const View &output = job.args.output, &input = job.args.input.values;
  return job.has_ramps() && output.type == input.type && is_laid_out_alike(output, input);
}

void run_short_rows(const Job& job, const Context& context) {
  const int threads = threads_for_each_row(job, context);
  dispatch_type(job, [&](auto element) {
    Launch(job.args.input.rows, threads, context.stream)
        .with_shared(shared_bytes(job) + head_bytes(job))
        .run(histogram_dense_rows<decltype(element)>, job, *Panels::of(job.args.input, 1, threads));
  });
}

void count(const Job& job, Panels panels, const Tables& tables, const Context& context) {
  Launch pass(cut(panels, job, context), kThreads, context.stream);
  dispatch_type(job, [&](auto element) {
    using T = decltype(element);
    if (!job.rule.given) pass.run(histogram_dense_extremes<T>, job.args.input, panels, tables);
    pass.with_shared(panels.rows * count_bytes(slot_count(job.rule)))
        .run(histogram_dense_count<T>, job, panels, tables);
  });
}

void write(const Job& job, Panels panels, const Tables& tables, const Context& context) {
  const int64_t rows = job.args.input.rows;
  const auto narrow = context.allocate<NarrowRamp>(rows * (slot_count(job.rule) + 1));
  Launch(rows, threads_for_each_row(job, context), context.stream)
      .with_shared(shared_bytes(job))
      .run(histogram_dense_tabulate, job, tables, narrow.get());
  const dim3 blocks = cut(panels, job, context);
  dispatch_type(job, [&](auto element) {
    Launch(blocks, kThreads, context.stream)
        .with_shared(panels.rows * head_bytes(job))
        .run(histogram_dense_write<decltype(element)>, job, panels, tables, narrow.get());
  });
}

}  // namespace highway_ext::histogram::cuda::dense
