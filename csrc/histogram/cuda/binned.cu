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
constexpr int64_t kShortRow = 1 << 14;
constexpr int kSlotBytes = sizeof(double) + sizeof(uint32_t);
constexpr int kMaxSharedSlots = 3500;
// Long rows go in chunks whose tables take about this much.
constexpr int64_t kChunkBytes = 1 << 22;

// One launch's work: to match if there is an output, and otherwise to store a tally.
struct Job {
  MatchArgs args;
  BinRule rule;
  Tally tally;

  HIGHWAY_INLINE bool matching() const { return args.output.data != nullptr; }
};

// The tables of a chunk of long rows. All but `tops` start as zeros.
struct Tables {
  bool local;  // whether a block's copy fits in shared memory
  int64_t span;
  unsigned long long* extremes;  // [rows, 2]: the largest complemented key, and the largest key
  uint32_t* counts;              // [rows, slots]
  double* tops;                  // [rows, slots]

  __device__ Bins bins_of(const BinRule& rule, int64_t row) const {
    return {rule, from_ordered_bits<double>(~extremes[2 * row]),
            from_ordered_bits<double>(extremes[2 * row + 1])};
  }
};

__device__ double* shared_tops() { return dynamic_shared<double>(); }
__device__ uint32_t* shared_counts(int slots) {
  return dynamic_shared<uint32_t>(slots * sizeof(double));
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
  uint32_t* counts = shared_counts(slot_count(job.rule));
  for (int slot = threadIdx.x; slot < slot_count(job.rule); slot += blockDim.x) counts[slot] = 0;
  __syncthreads();
  span.read(RowReader<Real>(job.args.input, row), [&](const auto& batch) {
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) {
      if (batch.takes_part(i)) atomicAdd(counts + bins.place_of(batch.values[i]).slot, 1u);
    }
  });
}

// Makes the counts running ones, and from those either the row's tally or its tops.
__device__ __forceinline__ void tabulate(const Job& job, int64_t row, const Bins& bins,
                                         uint32_t* counts, double* tops) {
  accumulate_in_place(counts, slot_count(job.rule));
  if (!job.matching()) {
    for (int i = threadIdx.x; i <= job.rule.bins; i += blockDim.x) {
      store_tally(job.tally, job.rule, row, i, counts);
    }
    if (threadIdx.x < 2) {
      job.tally.summary[2 * row + threadIdx.x] = threadIdx.x ? bins.high() : bins.low();
    }
  } else if (!job.args.split) {
    const BinMatcher matcher(job.args, job.rule, row, counts);
    const int last = slot_count(job.rule) - 1;
    for (int slot = threadIdx.x; slot <= last; slot += blockDim.x) {
      // A top is read only by the samples in its slot and in the next.
      const bool unused = counts[min(slot + 1, last)] == (slot > 0 ? counts[slot - 1] : 0);
      tops[slot] = unused ? 0 : matcher.top_of(slot);
    }
  }
}

template <typename Real>
__device__ __forceinline__ void write(const Job& job, int64_t row, const Span& span,
                                      const Bins& bins, const uint32_t* running,
                                      const double* tops) {
  const BinMatcher matcher(job.args, job.rule, row, running);
  const RowReader<Real> reader(job.args.input, row);
  if (job.args.split) {
    span.read(reader, [&](const auto& batch) { matcher.write<true>(bins, tops, batch); });
  } else {
    span.read(reader, [&](const auto& batch) { matcher.write<false>(bins, tops, batch); });
  }
}

// A search through a table that is in DRAM would take longer than all the rest of a short row.
__device__ void prefetch_table(const MatchArgs& args, int64_t row) {
  const Reference& reference = args.reference;
  const char* table = Quantiles::table_of(args, row);
  const int64_t bytes = reference.length * (reference.wide ? 8 : 4);
  if (threadIdx.x * 32 < bytes) ptx::prefetch_to_l2(table + threadIdx.x * 32);
}

template <typename Real>
__global__ void __launch_bounds__(kThreads, 4) histogram_bin_rows(const HIGHWAY_IN_PLACE Job job) {
  const int64_t row = blockIdx.x;
  const Span span{0, job.args.input.count};
  if (job.matching()) prefetch_table(job.args, row);
  const auto extremes =
      job.rule.given ? Extremes<Real>() : find_extremes<Real>(job.args.input, row, span);
  const Bins bins(job.rule, extremes.low, extremes.high);
  uint32_t* counts = shared_counts(slot_count(job.rule));
  count_in_shared<Real>(job, row, span, bins);
  tabulate(job, row, bins, counts, shared_tops());
  __syncthreads();
  if (job.matching()) write<Real>(job, row, span, bins, counts, shared_tops());
}

template <typename Real>
__global__ void __launch_bounds__(kThreads)
    histogram_find_extremes(const HIGHWAY_IN_PLACE Samples samples, Tables tables) {
  const auto extremes =
      find_extremes<Real>(samples, blockIdx.y, Span::of_block(tables.span, samples.count));
  if (threadIdx.x > 0) return;
  atomicMax(tables.extremes + 2 * blockIdx.y, ~ordered_bits<double>(extremes.low));
  atomicMax(tables.extremes + 2 * blockIdx.y + 1, ordered_bits<double>(extremes.high));
}

template <typename Real>
__global__ void __launch_bounds__(kThreads, 4)
    histogram_count_bins(const HIGHWAY_IN_PLACE Job job, Tables tables) {
  const int64_t row = blockIdx.y;
  const int slots = slot_count(job.rule);
  const Span span = Span::of_block(tables.span, job.args.input.count);
  const Bins bins = tables.bins_of(job.rule, row);
  uint32_t* counts = tables.counts + row * slots;
  if (tables.local) {
    count_in_shared<Real>(job, row, span, bins);
    __syncthreads();
    for (int slot = threadIdx.x; slot < slots; slot += blockDim.x) {
      if (shared_counts(slots)[slot] != 0) atomicAdd(counts + slot, shared_counts(slots)[slot]);
    }
    return;
  }
  span.read(RowReader<Real>(job.args.input, row), [&](const auto& batch) {
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) {
      const int slot = batch.takes_part(i) ? bins.place_of(batch.values[i]).slot : 0;
      claim(counts, slot, batch.takes_part(i), /*crowded=*/true);
    }
  });
}

__global__ void __launch_bounds__(kMaxThreads)
    histogram_tabulate(const HIGHWAY_IN_PLACE Job job, Tables tables) {
  const int64_t row = blockIdx.x, first = row * slot_count(job.rule);
  tabulate(job, row, tables.bins_of(job.rule, row), tables.counts + first, tables.tops + first);
}

template <typename Real>
__global__ void __launch_bounds__(kThreads, 4)
    histogram_write_bins(const HIGHWAY_IN_PLACE Job job, Tables tables) {
  const int64_t row = blockIdx.y;
  const int slots = slot_count(job.rule);
  const uint32_t* running = tables.counts + row * slots;
  const double* tops = tables.tops + row * slots;
  if (tables.local) {
    for (int slot = threadIdx.x; slot < slots; slot += blockDim.x) {
      shared_counts(slots)[slot] = running[slot];
      if (!job.args.split) shared_tops()[slot] = tops[slot];
    }
    __syncthreads();
    running = shared_counts(slots), tops = shared_tops();
  }
  write<Real>(job, row, Span::of_block(tables.span, job.args.input.count),
              tables.bins_of(job.rule, row), running, tops);
}

template <typename Real>
void run_long_rows(const Job& job, bool local, const Context& context) {
  const Samples& input = job.args.input;
  const int64_t slots = slot_count(job.rule), zeroed = input.rows * (16 + 4 * slots);
  const auto memory = context.allocate<char>(zeroed);
  const auto tops = context.allocate<double>(job.matching() ? input.rows * slots : 0);
  check_cuda(cudaMemsetAsync(memory.get(), 0, zeroed, context.stream), "clearing the counts");
  const Tables tables{local, span_length(input, kThreads * kBatchSize, 12, context.device),
                      reinterpret_cast<unsigned long long*>(memory.get()),
                      reinterpret_cast<uint32_t*>(memory.get() + 16 * input.rows), tops.get()};

  Launch pass(dim3((input.count - 1) / tables.span + 1, input.rows), kThreads, context.stream);
  const int channels = job.rule.levels ? channels_of(input) : 0;
  const int64_t byte_span =
      span_length(input, kByteThreads * 64, 12 * std::max(channels, 1), context.device);
  const Launch byte_pass(
      dim3((input.count - 1) / byte_span + 1, input.rows / std::max(channels, 1)), kByteThreads,
      context.stream);

  if (!job.rule.given) pass.run(histogram_find_extremes<Real>, input, tables);
  pass.with_shared(local ? slots * kSlotBytes : 0);
  if (channels == 0) pass.run(histogram_count_bins<Real>, job, tables);
  dispatch_channels(channels, [&](auto count) {
    byte_pass.run(histogram_count_bytes<count()>, input, job.rule, byte_span, tables.counts);
  });
  Launch(input.rows, threads_for(slots * kBatchSize, kMaxThreads), context.stream)
      .run(histogram_tabulate, job, tables);
  if (!job.matching()) return;
  if (channels == 0 || !is_laid_out_alike(job.args.output, input.values)) {
    return pass.run(histogram_write_bins<Real>, job, tables);
  }
  dispatch_channels(channels, [&](auto count) {
    byte_pass.run(histogram_write_bytes<count()>, job.args, job.rule, byte_span, tables.counts,
                  tables.tops);
  });
}

int64_t rows_in_chunk(int slots) {
  constexpr int kWholePictures = 12;  // rows, with any number of channels
  const int64_t rows = std::clamp<int64_t>(kChunkBytes / kSlotBytes / slots, 1, kMaxGridRows);
  return rows < kWholePictures ? rows : rows / kWholePictures * kWholePictures;
}

void run(const Job& job, const Context& context) {
  const Samples& input = job.args.input;
  const int slots = slot_count(job.rule);
  const bool local = slots <= kMaxSharedSlots && !context.cramped;
  const bool fused = local && input.count <= kShortRow;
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
            .with_shared(slots * kSlotBytes)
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

void count(const Samples& samples, const BinRule& rule, const Tally& tally,
           const Context& context) {
  run({{samples}, rule, tally}, context);
}

void match_by_bins(const MatchArgs& args, const BinRule& rule, const Context& context) {
  run({args, rule}, context);
}

void accumulate(const double* counts, int64_t rows, int64_t bins, double* cumulative,
                const Context& context) {
  Launch(ceil_div(rows, kWarpSize), kWarpSize, context.stream)
      .run(histogram_accumulate, counts, rows, bins, cumulative);
}

}  // namespace highway_ext::histogram::cuda
