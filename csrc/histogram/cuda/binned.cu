// Counting in bins, and matching from the counts.
//
// There are four steps: find a row's extremes, count it, tabulate the counts, and write. One block
// takes a short row through all four, with its tables in shared memory and the row in cache. A long
// row has a launch for each step, and tables in global memory, of which each block keeps a private
// copy unless there are too many bins for that.
#include "histogram/bins.h"
#include "histogram/cuda/bytes.cuh"
#include "histogram/orders.h"

namespace highway_ext::histogram::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kResidentBlocks = 4;  // that a multiprocessor should run at once
constexpr int64_t kShortRow = 1 << 14;
constexpr int kSlotBytes = sizeof(Ramp) + sizeof(uint32_t);
constexpr int kMaxSharedSlots = 3500;
// Long rows go in chunks whose tables take about this much.
constexpr int64_t kChunkBytes = 1 << 22;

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
};

// A block's shared memory holds the counts, and then the ramps if the job has any.
HIGHWAY_INLINE int count_bytes(int slots) {
  return round_up<int>(slots * sizeof(uint32_t), alignof(Ramp));
}
__device__ uint32_t* shared_counts() { return dynamic_shared<uint32_t>(); }
__device__ Ramp* shared_ramps(int slots) { return dynamic_shared<Ramp>(count_bytes(slots)); }

int shared_bytes(const Job& job) {
  const int slots = slot_count(job.rule);
  return count_bytes(slots) + (job.has_ramps() ? slots * static_cast<int>(sizeof(Ramp)) : 0);
}

// Every thread gets the result.
template <typename Real>
__device__ __forceinline__ Extremes<Real> find_extremes(const Samples& samples, int64_t row,
                                                        const Span& span) {
  __shared__ Real lows[kThreads / kWarpSize], highs[kThreads / kWarpSize];
  Extremes<Real> extremes;
  span.read(RowReader<Real>(samples, row),
            [&](const auto& batch) { extremes.include_finite(batch); });
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    extremes.include({__shfl_xor_sync(~0u, extremes.low, distance),
                      __shfl_xor_sync(~0u, extremes.high, distance)});
  }
  if (threadIdx.x % kWarpSize == 0) {
    lows[threadIdx.x / kWarpSize] = extremes.low;
    highs[threadIdx.x / kWarpSize] = extremes.high;
  }
  __syncthreads();
  for (int warp = 0; warp < blockDim.x / kWarpSize; ++warp) {
    extremes.include({lows[warp], highs[warp]});
  }
  return extremes;
}

// The hardware merges a warp's increments of one shared counter, so equal values do not queue.
template <typename Real>
__device__ __forceinline__ void count_in_shared(const Job& job, int64_t row, const Span& span,
                                                const Bins& bins) {
  uint32_t* counts = shared_counts();
  for (int slot = threadIdx.x; slot < slot_count(job.rule); slot += blockDim.x) counts[slot] = 0;
  __syncthreads();
  span.read(RowReader<Real>(job.args.input, row), [&](const auto& batch) {
    for_each_slot(job.rule, bins, batch, [&](int slot) { atomicAdd(counts + slot, 1u); });
  });
}

// Turns the counts into prefix sums, and makes from those either the row's tally or its ramps.
__device__ __forceinline__ void tabulate(const Job& job, int64_t row, const Bins& bins,
                                         uint32_t* counts, Ramp* ramps) {
  accumulate_in_place(counts, slot_count(job.rule));
  if (!job.matching()) {
    for (int i = threadIdx.x; i <= job.rule.bins; i += blockDim.x) {
      store_tally(job.tally, job.rule, row, i, counts);
    }
    if (threadIdx.x == 0) store_summary(job.tally, job.rule, row, bins, counts);
    return;
  }
  const BinMatcher matcher(job.args, job.rule, row, counts);
  if (threadIdx.x == 0) {
    assert_matchable(job.args, row, counts[slot_count(job.rule) - 1], matcher.has_no_reference());
  }
  if (job.args.split) return;
  const int last = slot_count(job.rule) - 1;
  for (int slot = threadIdx.x; slot <= last; slot += blockDim.x) {
    // A ramp is read only for the samples in its slot and in the next.
    const bool unused = counts[min(slot + 1, last)] == (slot > 0 ? counts[slot - 1] : 0);
    ramps[slot] = unused ? Ramp{} : matcher.ramp_of(slot);
  }
  if (job.rule.levels) return;
  __syncthreads();
  for (int bin = threadIdx.x; bin < job.rule.bins; bin += blockDim.x) {
    matcher.add_slopes(bins, ramps, kFirstBinSlot + bin);
  }
}

// Out of line, so that the loops over a short row's samples keep their registers.
__device__ __noinline__ void tabulate_in_shared(const Job& job, int64_t row, Bins bins) {
  tabulate(job, row, bins, shared_counts(), shared_ramps(slot_count(job.rule)));
}

template <typename Real>
__device__ __forceinline__ void write(const Job& job, int64_t row, const Span& span,
                                      const Bins& bins, const uint32_t* running,
                                      const Ramp* ramps) {
  const BinMatcher matcher(job.args, job.rule, row, running);
  const RowReader<Real> reader(job.args.input, row);
  if (matcher.splits()) {
    span.read(reader, [&](const auto& batch) { matcher.write_by_rank(bins, batch); });
  } else {
    span.read(reader, [&](const auto& batch) { matcher.write_by_ramp(bins, ramps, batch); });
  }
}

// A search through a table that is in DRAM would take longer than all the rest of a short row.
__device__ void prefetch_table(const MatchArgs& args, int64_t row) {
  const Reference& reference = args.reference;
  const char* table = Quantiles::table_of(args, row);
  const int64_t bytes = reference.length * (reference.wide ? 8 : 4);
  if (threadIdx.x * 32 < bytes) ptx::prefetch_l2(table + threadIdx.x * 32);
}

template <typename Real>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    histogram_bin_rows(const HIGHWAY_GRID_CONSTANT Job job) {
  const int64_t row = blockIdx.x;
  const Span span{0, job.args.input.count};
  if (job.matching()) prefetch_table(job.args, row);
  const auto extremes =
      job.rule.given ? Extremes<Real>() : find_extremes<Real>(job.args.input, row, span);
  const Bins bins(job.rule, extremes.low, extremes.high);
  count_in_shared<Real>(job, row, span, bins);
  tabulate_in_shared(job, row, bins);
  __syncthreads();
  if (!job.matching()) return;
  write<Real>(job, row, span, bins, shared_counts(), shared_ramps(slot_count(job.rule)));
}

template <typename Real>
__global__ void __launch_bounds__(kThreads)
    histogram_find_extremes(const HIGHWAY_GRID_CONSTANT Samples samples, Tables tables) {
  const auto extremes =
      find_extremes<Real>(samples, blockIdx.y, Span::of_block(tables.span, samples.count));
  if (threadIdx.x > 0) return;
  atomicMax(tables.extremes + 2 * blockIdx.y, ~ordered_bits<double>(extremes.low));
  atomicMax(tables.extremes + 2 * blockIdx.y + 1, ordered_bits<double>(extremes.high));
}

template <typename Real>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    histogram_count_bins(const HIGHWAY_GRID_CONSTANT Job job, Tables tables) {
  const int64_t row = blockIdx.y;
  const int slots = slot_count(job.rule);
  const Span span = Span::of_block(tables.span, job.args.input.count);
  const Bins bins = tables.bins_of(job.rule, row);
  uint32_t* counts = tables.counts + row * slots;
  if (tables.local) {
    count_in_shared<Real>(job, row, span, bins);
    __syncthreads();
    for (int slot = threadIdx.x; slot < slots; slot += blockDim.x) {
      if (shared_counts()[slot] != 0) atomicAdd(counts + slot, shared_counts()[slot]);
    }
    return;
  }
  span.read(RowReader<Real>(job.args.input, row), [&](const auto& batch) {
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) {
      const Real value = batch.values[i];
      const int slot = !batch.takes_part(i)                   ? 0
                       : sizeof(Real) == 4 && job.rule.levels ? slot_of_level(job.rule, value)
                                                              : bins.place_of(value).slot;
      count_one(counts, slot, batch.takes_part(i), /*crowded=*/true);
    }
  });
}

__global__ void __launch_bounds__(kMaxThreads)
    histogram_tabulate(const HIGHWAY_GRID_CONSTANT Job job, Tables tables) {
  const int64_t row = blockIdx.x, first = row * slot_count(job.rule);
  tabulate(job, row, tables.bins_of(job.rule, row), tables.counts + first, tables.ramps + first);
}

template <typename Real>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    histogram_write_bins(const HIGHWAY_GRID_CONSTANT Job job, Tables tables) {
  const int64_t row = blockIdx.y;
  const int slots = slot_count(job.rule);
  const uint32_t* running = tables.counts + row * slots;
  const Ramp* ramps = tables.ramps + row * slots;
  if (tables.local) {
    for (int slot = threadIdx.x; slot < slots; slot += blockDim.x) {
      shared_counts()[slot] = running[slot];
      if (job.has_ramps()) shared_ramps(slots)[slot] = ramps[slot];
    }
    __syncthreads();
    running = shared_counts(), ramps = shared_ramps(slots);
  }
  write<Real>(job, row, Span::of_block(tables.span, job.args.input.count),
              tables.bins_of(job.rule, row), running, ramps);
}

template <typename Real>
void run_long_rows(const Job& job, bool local, const Context& context) {
  const Samples& input = job.args.input;
  const int64_t slots = slot_count(job.rule), zeroed = input.rows * (16 + 4 * slots);
  const auto memory = context.allocate<char>(zeroed);
  const auto ramps = context.allocate<Ramp>(job.has_ramps() ? input.rows * slots : 0);
  check_cuda(cudaMemsetAsync(memory.get(), 0, zeroed, context.stream), "clearing the counts");
  Tables tables{local, span_length(input, kThreads * kBatchSize, 12, context.device),
                reinterpret_cast<unsigned long long*>(memory.get()),
                reinterpret_cast<uint32_t*>(memory.get() + 16 * input.rows), ramps.get()};

  Launch pass(dim3((input.count - 1) / tables.span + 1, input.rows), kThreads, context.stream);
  const int channels = job.rule.levels ? channels_of(input) : 0;
  const int64_t byte_span =
      span_length(input, kByteThreads * 64, 12 * std::max(channels, 1), context.device);
  const Launch byte_pass(
      dim3((input.count - 1) / byte_span + 1, input.rows / std::max(channels, 1)), kByteThreads,
      context.stream);

  if (!job.rule.given) pass.run(histogram_find_extremes<Real>, input, tables);
  pass.with_shared(local ? count_bytes(slots) : 0);
  if (channels == 0) pass.run(histogram_count_bins<Real>, job, tables);
  dispatch_channels(channels, [&](auto count) {
    byte_pass.run(histogram_count_bytes<count()>, input, job.rule, byte_span, tables.counts);
  });
  Launch(input.rows, threads_for(slots * kBatchSize, kMaxThreads), context.stream)
      .run(histogram_tabulate, job, tables);
  if (!job.matching()) return;
  if (channels == 0 || !is_laid_out_alike(job.args.output, input.values)) {
    // Ramps are large, so they stay in global memory if copies would leave room for fewer blocks.
    tables.local = local && shared_bytes(job) <= context.device.shared_bytes / kResidentBlocks;
    return pass.with_shared(tables.local ? shared_bytes(job) : 0)
        .run(histogram_write_bins<Real>, job, tables);
  }
  dispatch_channels(channels, [&](auto count) {
    byte_pass.run(histogram_write_bytes<count()>, job.args, job.rule, byte_span, tables.counts,
                  tables.ramps);
  });
}

int64_t rows_in_chunk(int slots) {
  constexpr int kWholePictures = 12;  // a multiple of every number of channels
  const int64_t rows = std::clamp<int64_t>(kChunkBytes / kSlotBytes / slots, 1, kMaxGridRows);
  return rows < kWholePictures ? rows : rows / kWholePictures * kWholePictures;
}

void run(const Job& job, const Context& context) {
  const Samples& input = job.args.input;
  const int slots = slot_count(job.rule);
  const bool local = slots <= kMaxSharedSlots && !context.cramped;
  const bool fused = local && input.count <= kShortRow &&
                     shared_bytes(job) <= context.device.shared_bytes - kFixedSharedBytes;
  const int64_t most_rows = fused ? kMaxBlocks : rows_in_chunk(slots);
  dispatch_real(is_wide(input.values.type), [&](auto real) {
    for (int64_t row = 0; row < input.rows; row += most_rows) {
      Job chunk = job;
      chunk.args.input = input.chunk(row, most_rows);
      if (!job.matching()) chunk.tally = job.tally.from_row(row, job.rule.bins);
      if (fused) {
        // With rows to spare, small blocks let one row's waits overlap another's work.
        const int most = input.rows > 16 * context.device.multiprocessors ? kThreads / 2 : kThreads;
        Launch(chunk.args.input.rows, threads_for(std::max<int64_t>(input.count, slots), most),
               context.stream)
            .with_shared(shared_bytes(job))
            .run(histogram_bin_rows<decltype(real)>, chunk);
      } else {
        run_long_rows<decltype(real)>(chunk, local, context);
      }
    }
  });
}

// A thread for each row, since the order of the additions must be the CPU's.
__global__ void histogram_accumulate(const double* counts, int64_t rows, int64_t bins,
                                     double* cumulative) {
  const int64_t row = static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (row < rows) accumulate_row(counts + row * bins, bins, cumulative + row * (bins + 1));
}

}  // namespace

void count(const CountArgs& args, const CudaContext& context) {
  run({{args.samples}, args.rule, args.tally}, Context(context));
}

void match_by_bins(const BinnedMatchArgs& args, const CudaContext& context) {
  run({args.match, args.rule}, Context(context));
}

void accumulate(const AccumulateArgs& args, const CudaContext& context) {
  current_device();  // It throws a clear error if this build has no code for the card.
  Launch(ceil_div(args.rows, kWarpSize), kWarpSize, context.stream)
      .run(histogram_accumulate, args.counts, args.rows, args.bins, args.cumulative);
}

}  // namespace highway_ext::histogram::cuda
