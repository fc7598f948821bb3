// Exact matching of long rows of up to 16 bits, by counting. Those of 8 bits go to binned.cu.
//
// One pass counts each pattern of bits. Each level that occurs is then matched once, into a table
// by pattern, and a second pass looks every sample up there.
//
// 65,536 counters fit in shared memory only with 16 bits each, so two share a word. The thread
// whose increment wraps one round sees that in the word's old value, and puts the global counts
// right.
#include "histogram/cuda/planar.cuh"
#include "histogram/cuda/tabulate.cuh"

namespace highway_ext::histogram::cuda {
namespace {

constexpr int kPatterns = 1 << 16;
constexpr int kThreads = 256;
constexpr int kInFlight = 8;
constexpr int64_t kChunkBytes = 1 << 22;

// The same samples with each one's bits as its value. Only the mask leaves any out.
Samples patterns_of(Samples samples) {
  samples.values.type = Element::kUInt16;
  samples.nodata = NAN;
  return samples;
}

__device__ double value_of_pattern(Element type, uint16_t pattern) {
  double value = 0;
  with_typed(&pattern, type, [&](const auto* typed) {
    if constexpr (sizeof(*typed) == sizeof(pattern)) value = value_of(*typed);
  });
  return value;
}

// The counts of a chunk of rows, by level.
struct LevelCounts {
  Levels levels;
  uint32_t nodata;   // a level, or past the last
  uint32_t* counts;  // [rows, kPatterns], and later their prefix sums

  __device__ uint32_t* of_row(int64_t row) const { return counts + row * kPatterns; }
  __device__ bool takes_part(uint32_t level) const {
    return level <= levels.last() && level != nodata;
  }

  __device__ void add(int64_t row, uint32_t pattern, uint32_t count) const {
    const uint32_t level = levels.of_bits(pattern);
    if (count != 0 && takes_part(level)) atomicAdd(of_row(row) + level, count);
  }
};

// A block counts those of a span's patterns whose bits above `low_bits` are blockIdx.z. Without
// `panels.rows`, it reads the row in any layout.
__global__ void __launch_bounds__(kMaxThreads)
    histogram_count_levels(const HIGHWAY_GRID_CONSTANT Samples patterns,
                           const HIGHWAY_GRID_CONSTANT Panels panels, int64_t span, int low_bits,
                           LevelCounts totals) {
  const int row = blockIdx.x, word_count = 1 << (low_bits - 1);
  uint32_t* const words = dynamic_shared<uint32_t>();
  for (int i = threadIdx.x; i < word_count; i += blockDim.x) words[i] = 0;
  __syncthreads();

  // Zero and nodata may each be half of a row, and would queue at one word.
  const uint32_t nodata = totals.nodata < kPatterns ? totals.levels.bits(totals.nodata) : 0;
  uint32_t zeros = 0;
  const auto count = [&](uint32_t pattern, bool exists) {
    zeros += exists && pattern == 0;
    if (!exists || pattern == 0 || pattern == nodata || pattern >> low_bits != blockIdx.z) return;
    const int shift = pattern % 2 * 16;
    const uint32_t old = atomicAdd(words + (pattern / 2 & (word_count - 1)), 1u << shift);
    if ((~old >> shift & 0xffff) != 0) return;
    totals.add(row, pattern, 1 << 16);
    if (shift == 0) totals.add(row, pattern + 1, old == ~0u ? (1 << 16) - 1 : ~0u);  // the carry
  };
  if (panels.rows != 0) {
    const PanelWalk<uint16_t> walk(patterns, panels, row, blockIdx.y);
    walk.each<kInFlight, false>(nullptr, [&](const auto& lanes, uint32_t present) {
#pragma unroll
      for (int i = 0; i < kLanes; ++i) count(lanes[i], present >> i & 1);
    });
  } else {
    const Span own{blockIdx.y * span, min((blockIdx.y + 1) * span, patterns.count)};
    own.read(RowReader<float>(patterns, row), [&](const auto& batch) {
#pragma unroll
      for (int i = 0; i < kBatchSize; ++i) count(batch.values[i], batch.takes_part(i));
    });
  }
  zeros += sum_before(zeros);  // It synchronises.
  if (threadIdx.x == blockDim.x - 1 && blockIdx.z == 0) totals.add(row, 0, zeros);
  const auto* halves = reinterpret_cast<const uint16_t*>(words);
  for (int i = threadIdx.x; i < 2 * word_count; i += blockDim.x) {
    totals.add(row, blockIdx.z << low_bits | i, halves[i]);
  }
}

// Turns a row's counts into prefix sums. With a table, they go there as in Form::kLevels.
__global__ void __launch_bounds__(kMaxThreads)
    histogram_total_levels(LevelCounts totals, double* table, double* summary) {
  constexpr int kEach = kPatterns / kMaxThreads / 4;
  const int64_t row = blockIdx.x;
  const int lane = threadIdx.x % kWarpSize,
            first = threadIdx.x / kWarpSize * kWarpSize * kEach + lane;
  uint4* const fours = reinterpret_cast<uint4*>(totals.of_row(row));
  uint32_t sum = 0;
#pragma unroll 8
  for (int i = 0; i < kEach; ++i) {
    const uint4 four = fours[first + i * kWarpSize];
    sum += four.x + four.y + four.z + four.w;
  }
  uint32_t before = __shfl_sync(~0u, sum_before(sum), 0);
  const uint32_t last = totals.levels.last();
#pragma unroll 4
  for (int i = 0; i < kEach; ++i) {
    const int at = first + i * kWarpSize;
    uint4 four = fours[at];
    const uint32_t through = before + sum_through_lane(four.x + four.y + four.z + four.w);
    four = {through - four.w - four.z - four.y, through - four.w - four.z, through - four.w,
            through};
    before = __shfl_sync(~0u, through, kWarpSize - 1);
    if (table == nullptr) fours[at] = four;
    const uint32_t running[]{four.x, four.y, four.z, four.w};
#pragma unroll
    for (int j = 0; j < 4 && table != nullptr; ++j) {
      if (4 * at + j <= last) table[row * (last + 1) + 4 * at + j] = running[j];
    }
  }
  if (table != nullptr && threadIdx.x < 2) {
    summary[2 * row + threadIdx.x] = totals.levels.value(threadIdx.x * last);
  }
}

// Fills `results`, [rows, kPatterns] of double, or with `is_final` of the output's 16-bit type. A
// pattern that does not occur gets none.
__global__ void __launch_bounds__(kThreads)
    histogram_match_levels(const HIGHWAY_GRID_CONSTANT MatchArgs args, LevelCounts totals,
                           void* results, bool is_final) {
  const int64_t row = blockIdx.y, pattern = blockIdx.x * kThreads + threadIdx.x;
  const uint32_t* running = totals.of_row(row);
  const uint32_t level = totals.levels.of_bits(pattern), count = running[kPatterns - 1];
  if (pattern == 0) assert_matchable(args, row, count, Mapping(args, row).empty());
  double result = value_of_pattern(args.input.values.type, pattern);
  if (totals.takes_part(level)) {
    if (running[level] == (level > 0 ? running[level - 1] : 0)) return;
    const Mapping mapping(args, row);
    const double value = mapping.empty() ? result : result + 0;  // -0 is matched as 0.
    result = finished(args, args.strength_of(row), value, mapping.at(value, running[level], count));
  }
  if (result != result && is_integer(args.output.type)) result = args.hole.nodata;
  with_typed(results, is_final ? args.output.type : Element::kFloat64,
             [&](auto* typed) { convert(result, typed[row * kPatterns + pattern]); });
}

// With kLocal, a panel is one row, and the block copies its table into shared memory.
template <bool kLocal>
__global__ void __launch_bounds__(kMaxThreads)
    histogram_write_panels(const HIGHWAY_GRID_CONSTANT Samples patterns,
                           const HIGHWAY_GRID_CONSTANT Panels panels, const uint16_t* results,
                           void* output) {
  results += int64_t{blockIdx.x} * panels.rows * kPatterns;
  if constexpr (kLocal) {
#pragma unroll
    for (int i = 0; i < kPatterns * sizeof(uint16_t) / sizeof(uint4); i += kMaxThreads) {
      dynamic_shared<uint4>()[i + threadIdx.x] =
          reinterpret_cast<const uint4*>(results)[i + threadIdx.x];
    }
    __syncthreads();
  }
  const PanelWalk<uint16_t> walk(patterns, panels, blockIdx.x, blockIdx.y);
  uint32_t tables[kLanes];
#pragma unroll
  for (int i = 0; i < kLanes; ++i) tables[i] = walk.row_of(i) * kPatterns;
  walk.each<kInFlight, true>(output, [&](auto& lanes, uint32_t) {
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      lanes[i] =
          kLocal ? dynamic_shared<uint16_t>()[lanes[i]] : __ldg(results + tables[i] + lanes[i]);
    }
  });
}

__global__ void __launch_bounds__(kThreads)
    histogram_write_levels(const HIGHWAY_GRID_CONSTANT MatchArgs args,
                           const HIGHWAY_GRID_CONSTANT Samples patterns, int64_t span,
                           const double* results) {
  const int64_t row = blockIdx.x;
  const RowWriter writer(args, row);
  const Span own{blockIdx.y * span, min((blockIdx.y + 1) * span, patterns.count)};
  own.read(RowReader<float>(patterns, row), [&](const auto& batch) {
    double values[kBatchSize];
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) {
      const uint32_t pattern = batch.values[i];
      values[i] = batch.takes_part(i) ? results[row * kPatterns + pattern]
                                      : value_of_pattern(args.input.values.type, pattern);
    }
    writer.write(batch.first, batch.step, (1u << batch.size) - 1, values);
  });
}

// Counts a chunk of rows. It holds the counts' memory.
class Counter {
 public:
  Counter(const Samples& samples, double* table, double* summary, const Context& context)
      : memory_(context.allocate<uint32_t>(samples.rows * kPatterns)),
        totals{Levels::of(samples.values.type), kPatterns, memory_.get()} {
    if (samples.nodata == samples.nodata) totals.nodata = totals.levels.up_to(samples.nodata) - 1;
    check_cuda(cudaMemsetAsync(memory_.get(), 0, samples.rows * kPatterns * sizeof(uint32_t),
                               context.stream),
               "clearing the counts");
    // With less shared memory, the patterns are divided between blocks that each read every sample.
    int low_bits = 16;
    const int room =
        context.cramped ? kPatterns / 2 : context.device.shared_bytes - kFixedSharedBytes;
    while (2 << low_bits > room) --low_bits;
    const int shares = kPatterns >> low_bits,
              blocks = std::max(context.device.multiprocessors / shares, 1);

    const Samples patterns = patterns_of(samples);
    Panels panels = Panels::of(patterns, 1, kMaxThreads).value_or(Panels{});
    const int64_t spans = std::max<int64_t>(blocks / samples.rows, 1);
    const int64_t span = std::max<int64_t>((samples.count - 1) / spans + 1, kPatterns);
    dim3 grid = panels.rows != 0 ? panels.cut(patterns, blocks, kPatterns / panels.step)
                                 : dim3(samples.rows, (samples.count - 1) / span + 1);
    grid.z = shares;
    Launch(grid, kMaxThreads, context.stream)
        .with_shared(2 << low_bits)
        .run(histogram_count_levels, patterns, panels, span, low_bits, totals);
    Launch(samples.rows, kMaxThreads, context.stream)
        .run(histogram_total_levels, totals, table, summary);
  }

 private:
  std::shared_ptr<uint32_t> memory_;

 public:
  LevelCounts totals;
};

void match_chunk(const MatchArgs& args, const Context& context) {
  const Samples &input = args.input, patterns = patterns_of(input);
  const Counter counter(input, nullptr, nullptr, context);
  std::optional<Panels> panels;
  if (is_laid_out_alike(args.output, input.values))
    panels = Panels::of(patterns, kMaxPanelRows, kMaxThreads);
  const auto results =
      context.allocate<char>(input.rows * kPatterns * (panels ? 2 : sizeof(double)));
  Launch(dim3(kPatterns / kThreads, input.rows), kThreads, context.stream)
      .run(histogram_match_levels, args, counter.totals, results.get(), panels.has_value());
  if (!panels) {
    const int64_t span = span_length(input, kThreads * kBatchSize, 12, context.device);
    return Launch(dim3(input.rows, (input.count - 1) / span + 1), kThreads, context.stream)
        .run(histogram_write_levels, args, patterns, span,
             reinterpret_cast<const double*>(results.get()));
  }
  constexpr int kTableBytes = kPatterns * sizeof(uint16_t);
  const bool local =
      panels->rows == 1 && !context.cramped && kTableBytes <= context.device.shared_bytes;
  const dim3 blocks =
      panels->cut(input, context.device.multiprocessors * (local ? 1 : 4), kInFlight);
  Launch(blocks, kMaxThreads, context.stream)
      .with_shared(local ? kTableBytes : 0)
      .run(local ? histogram_write_panels<true> : histogram_write_panels<false>, patterns, *panels,
           reinterpret_cast<const uint16_t*>(results.get()), args.output.data);
}

// Their tables take a few megabytes, or a small share of the samples' memory.
int64_t rows_in_chunk(const Samples& samples) {
  const int64_t bytes = std::max(kChunkBytes, samples.rows * samples.count / 4);
  return samples.in_whole_panels(
      std::min(bytes / (kPatterns * sizeof(uint32_t)), size_t{kMaxGridRows}));
}

// Up to a panel's rows are counted where they lie, at no cost in memory.
bool is_widely_interleaved(const Samples& samples) { return samples.interleaved() > kMaxPanelRows; }

}  // namespace

void match_by_levels(const LevelMatchArgs& args, const CudaContext& cuda_context) {
  const Context context(cuda_context);
  const auto match = [&](const MatchArgs& all) {
    const int64_t most = rows_in_chunk(all.input);
    for (int64_t row = 0; row < all.input.rows; row += most) {
      MatchArgs chunk = all;
      chunk.input = all.input.chunk(row, most);
      match_chunk(chunk, context);
    }
  };
  const Samples& input = args.match.input;
  if (is_byte(input.values.type)) return run_bytes(args.match, {}, context);
  is_widely_interleaved(input) ? with_planar_rows(args.match, context, match) : match(args.match);
}

void count_levels(const LevelCountArgs& args, const CudaContext& cuda_context) {
  const Context context(cuda_context);
  if (is_byte(args.samples.values.type)) {
    return run_bytes({args.samples}, {.cumulative = args.table, .summary = args.summary}, context);
  }
  std::optional<PlanarRows> planar;
  if (is_widely_interleaved(args.samples)) planar.emplace(args.samples, context);
  const Samples& samples = planar ? planar->samples : args.samples;
  const int64_t most = rows_in_chunk(samples), length = Levels::of(samples.values.type).last() + 1;
  for (int64_t row = 0; row < samples.rows; row += most) {
    const Counter counter(samples.chunk(row, most), args.table + row * length,
                          args.summary + 2 * row, context);
  }
}

}  // namespace highway_ext::histogram::cuda
