// Counting in bins, and matching from the counts.
//
// There are four steps: find a row's extremes, count it, tabulate the counts, and write. One block
// takes a short row through all four, with its tables in shared memory and the row in cache. A long
// row has a launch for each step, and tables in global memory, of which each block keeps a private
// copy unless there are too many bins for that. The kernels here read any layout and dtype. Those
// of dense.cu, resident.cu and bytes.cuh take over the steps that they can.
#include "histogram/cuda/bytes.cuh"
#include "histogram/cuda/planar.cuh"
#include "histogram/cuda/tabulate.cuh"
#include "histogram/orders.h"

namespace highway_ext::histogram::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kResidentBlocks = 4;  // that a multiprocessor should run at once
constexpr int64_t kShortRow = 1 << 14;
constexpr int64_t kMostTransposed = 1 << 26;  // samples at a time
constexpr int kSlotBytes = sizeof(Ramp) + sizeof(uint32_t);
constexpr int kMaxSharedSlots = 3500;
// Long rows go in chunks whose tables take about this much, or a share of the samples' memory.
constexpr int64_t kChunkBytes = 1 << 22;

// Every thread gets the result.
template <typename Real>
__device__ __forceinline__ Extremes<Real> find_extremes(const Samples& samples, int64_t row,
                                                        const Span& span) {
  Extremes<Real> extremes;
  span.read(RowReader<Real>(samples, row),
            [&](const auto& batch) { extremes.include_finite(batch); });
  merge_in_block(extremes);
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

// Out of line, so that the loops over a short row's samples keep their registers.
__device__ __noinline__ void tabulate_in_shared(const Job& job, int64_t row, Bins bins) {
  tabulate</*kLevels=*/true>(job, row, bins, shared_counts(), shared_ramps(slot_count(job.rule)));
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
  if (threadIdx.x == 0) tables.include(blockIdx.y, extremes.low, extremes.high);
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
  tabulate</*kLevels=*/true>(job, row, tables.bins_of(job.rule, row), tables.counts + first,
                             tables.ramps + first);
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
  const std::optional<Panels> panels = dense::panels_of(job, context);
  const bool writes_densely = panels && dense::can_write(job);
  if (writes_densely && panels->rows == 1 && dense::match_in_teams(job, context)) return;
  const auto memory = context.allocate<char>(zeroed);
  const auto ramps =
      context.allocate<Ramp>(job.has_ramps() && !writes_densely ? input.rows * slots : 0);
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

  if (panels) {
    dense::count(job, *panels, tables, context);
    if (writes_densely) return dense::write(job, *panels, tables, context);
  } else if (channels == 0) {
    if (!job.rule.given) pass.run(histogram_find_extremes<Real>, input, tables);
    pass.with_shared(local ? count_bytes(slots) : 0).run(histogram_count_bins<Real>, job, tables);
  }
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

int64_t rows_in_chunk(const Samples& input, int slots) {
  const int64_t share = input.rows * input.count * bytes_in(input.values.type) / 2;
  const int64_t bytes = input.interleaved() > 1 ? std::max(kChunkBytes, share) : kChunkBytes;
  return input.in_whole_panels(std::min(bytes / kSlotBytes / slots, kMaxGridRows));
}

void run(const Job& job, const Context& context) {
  const Samples& input = job.args.input;
  const int slots = slot_count(job.rule);
  const bool local = slots <= kMaxSharedSlots && !context.cramped;
  const std::optional<Panels> panels = dense::panels_of(job, context);
  // Interleaved rows are read together, however short they are.
  const bool fused = local && input.count <= kShortRow && (!panels || panels->rows == 1) &&
                     shared_bytes(job) <= context.device.shared_bytes - kFixedSharedBytes;
  const int64_t most_rows = fused ? kMaxBlocks : rows_in_chunk(input, slots);
  dispatch_real(is_wide(input.values.type), [&](auto real) {
    for (int64_t row = 0; row < input.rows; row += most_rows) {
      Job chunk = job;
      chunk.args.input = input.chunk(row, most_rows);
      if (!job.matching()) chunk.tally = job.tally.from_row(row, job.rule.bins);
      if (fused && panels && (!job.matching() || dense::can_write(job)) &&
          dense::fits_in_block(job, context)) {
        dense::run_short_rows(chunk, context);
      } else if (fused) {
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

void match_by_bins(const BinnedMatchArgs& args, const CudaContext& cuda_context) {
  const Context context(cuda_context);
  const Samples& input = args.match.input;
  const auto match = [&](const MatchArgs& own) { run({own, args.rule}, context); };
  if (input.count > kShortRow || input.interleaved() == 1) return match(args.match);
  // Short rows are transposed in less time than their tables take to go through global memory.
  const int64_t most_rows = input.in_whole_panels(kMostTransposed / input.count);
  for (int64_t row = 0; row < input.rows; row += most_rows) {
    MatchArgs chunk = args.match;
    chunk.input = input.chunk(row, most_rows);
    with_planar_rows(chunk, context, match);
  }
}

void run_bytes(const MatchArgs& args, const Tally& tally, const Context& context) {
  const double low = args.input.values.type == Element::kInt8 ? -128 : 0;
  run({args, {kByteValues - 1, /*levels=*/true, /*given=*/true, low, low + kByteValues - 1}, tally},
      context);
}

void accumulate(const AccumulateArgs& args, const CudaContext& context) {
  current_device();  // It throws a clear error if this build has no code for the card.
  Launch(ceil_div(args.rows, kWarpSize), kWarpSize, context.stream)
      .run(histogram_accumulate, args.counts, args.rows, args.bins, args.cumulative);
}

}  // namespace highway_ext::histogram::cuda
