// Exact matching: each sample's rank in its row is looked up in the reference.
//
// A short row is read, ranked, looked up and written by one block. A long row is scattered into a
// workspace, bucket after bucket, and each sample's index there is recorded. A block then replaces
// a bucket's entries with their results, and a last pass gathers those into the output. Writing
// each bucket's results directly would touch memory all over the row, while the gather reads each
// bucket from front to back. Samples that equal a splitter share one entry and one lookup. With
// several levels, each one's entries are replaced by indices into the next, and then by results.
//
// Every sample is read before anything is written in its place, so the output may be the input.
#include "histogram/cuda/bucket.cuh"
#include "histogram/cuda/partition.cuh"
#include "histogram/cuda/planar.cuh"
#include "histogram/cuda/sources.h"
#include "histogram/quantiles.h"

namespace highway_ext::histogram::cuda {
namespace {

// Long rows go in chunks of about this many samples, which bounds the working memory.
constexpr int64_t kChunkSamples = 1 << 27;

// Prefetches the part of the reference that the block will look up. One thread reads
// the row's summary for the block, which may use the result after its next barrier.
__device__ const Quantiles& prepare_lookups(const MatchArgs& args, int64_t row, uint32_t rank,
                                            uint32_t count) {
  alignas(Quantiles) __shared__ char storage[sizeof(Quantiles)];
  // The last warp does this, because the first is busy sampling keys.
  if (threadIdx.x >= blockDim.x - kWarpSize) {
    const Quantiles quantiles(args, row);
    for (uint32_t i = threadIdx.x % kWarpSize * 16; i < count; i += kWarpSize * 16) {
      ptx::prefetch_l2(quantiles.address_near(rank + i));
    }
    if (threadIdx.x == blockDim.x - 1) new (storage) Quantiles(quantiles);
  }
  return reinterpret_cast<const Quantiles&>(storage);
}

// Finishes a matched value, and rounds it now if a float would round it twice.
template <typename Result>
__device__ __noinline__ Result finished_as(const MatchArgs& args, int row, double value,
                                           double matched) {
  const double result = finished(args, args.strength_of(row), value, matched);
  return sizeof(Result) == 4 && is_integer(args.output.type) ? rint(result) : result;
}

// Returns the result for a value. Of the `count` samples in its row, `rank` are less or equal.
template <typename Result>
__device__ __noinline__ Result result_for(const MatchArgs& args, int row, double value,
                                          uint32_t rank, uint32_t count) {
  const Quantiles quantiles(args, row);
  const double matched = quantiles.empty() ? value : quantiles.at(rank, count, args.split);
  return finished_as<Result>(args, row, value, matched);
}

// Holds a thread's places in 16 bits each, which frees registers while the lookups run.
class PackedPlaces {
 public:
  __device__ explicit PackedPlaces(const uint32_t (&places)[kBatchSize]) {
    static_assert(kMaxRankerThreads * kBatchSize <= 1 << 16);
#pragma unroll
    for (int i = 0; i < kBatchSize / 2; ++i) {
      pairs_[i] = __byte_perm(places[2 * i], places[2 * i + 1], 0x5410);
    }
  }

  __device__ uint32_t operator[](int i) const { return pairs_[i / 2] >> i % 2 * 16 & 0xffff; }

 private:
  uint32_t pairs_[kBatchSize / 2];
};

// Replaces each grouped entry with its result. `before` samples of the row's `count` are smaller
// than all of them. The lookups go in the order of the places, which is nearly that of the table.
template <typename Order>
__device__ __forceinline__ void look_up(const Ranker<Order>& ranker, const MatchArgs& args, int row,
                                        const Quantiles& quantiles, uint32_t before,
                                        uint32_t count) {
  using Result = ResultIn<typename Order::Entry>;
  constexpr int kAtOnce = Ranker<Order>::kAtOnce;
  __shared__ uint32_t queued;
  if (threadIdx.x == 0) queued = 0;
  const uint32_t total = ranker.count();
  uint32_t ranks[kBatchSize / kAtOnce][kAtOnce];
  ranker.template rank_all</*kStable=*/false>([&](int first, const auto&, const auto& found) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) ranks[first / kAtOnce][i] = before + found[i];
  });
  __syncthreads();

  const auto original = [&](uint32_t place) -> double { return Order::value(ranker.entry(place)); };
  const bool is_plain = !args.adjusts && !(sizeof(Result) == 4 && is_integer(args.output.type));
  const auto finish = [&](uint32_t place, auto matched) {
    result_in(ranker.entry(place)) = is_plain
                                         ? static_cast<Result>(matched)
                                         : finished_as<Result>(args, row, original(place), matched);
  };
  // Even one tie in a hundred of the reference's samples would hold up most warps, so the lookups
  // that have to interpolate wait in a queue, and are then done side by side.
  uint32_t* const queue = ranker.scratch();
  const auto read_off = [&](auto real) {
    const bool is_possible = quantiles.can_read_off(count);
#pragma unroll
    for (int round = 0; round < kBatchSize / kAtOnce; ++round) {
      const uint32_t first = round * kAtOnce * blockDim.x + threadIdx.x;
      if (first >= total) break;
      decltype(real) matched[kAtOnce];
      const uint32_t known =
          is_possible ? quantiles.read_off(ranks[round], Order::kSplit, matched) : 0;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const uint32_t place = first + i * blockDim.x;
        if (place >= total) break;
        if (known >> i & 1) {
          finish(place, matched[i]);
        } else {
          queue[atomicAdd(&queued, 1u)] = place << 16 | (ranks[round][i] - before);
        }
      }
    }
  };
  quantiles.wide() ? read_off(0.0) : read_off(0.0F);
  __syncthreads();
  if (queued == 0) return;
  for (uint32_t i = threadIdx.x; i < queued; i += blockDim.x) {
    const uint32_t place = queue[i] >> 16, rank = before + (queue[i] & 0xffff);
    finish(place, quantiles.empty() ? original(place) : quantiles.at(rank, count, Order::kSplit));
  }
  __syncthreads();
}

// How many blocks that rank should be resident together. Smaller entries need fewer registers.
template <typename Order>
constexpr int kResidentRankers = sizeof(typename Order::Entry) == 4 ? 3 : 2;

template <typename Order>
__global__ void __launch_bounds__(kMaxRankerThreads, kResidentRankers<Order>)
    histogram_match_rows(const HIGHWAY_GRID_CONSTANT MatchArgs args) {
  const Quantiles& quantiles = prepare_lookups(args, blockIdx.x, 0, args.input.count);
  Ranker<Order> ranker;
  uint32_t places[kBatchSize];
  const auto batch = group_row(ranker, args.input, blockIdx.x, places);
  const PackedPlaces packed(places);
  const uint32_t absent = ~batch.taking_part & ((1u << batch.size) - 1);
  if (absent != 0) RowWriter(args, blockIdx.x).write(threadIdx.x, blockDim.x, absent, batch.values);
  // The lookups reuse the memory that holds the count.
  __shared__ uint32_t count;
  if (threadIdx.x == 0) count = ranker.count();
  look_up(ranker, args, blockIdx.x, quantiles, 0, ranker.count());
  ResultIn<typename Order::Entry> results[kBatchSize] = {};
#pragma unroll
  for (int i = 0; i < kBatchSize; ++i) {
    if (batch.takes_part(i)) results[i] = result_in(ranker.entry(packed[i]));
  }
  RowWriter(args, blockIdx.x).write(threadIdx.x, blockDim.x, batch.taking_part, results);
  if (threadIdx.x == 0) assert_matchable(args, blockIdx.x, count, quantiles.empty());
}

// Totals a part's classes, and puts the result for each splitter's ties in their first entry.
template <typename Order>
__global__ void histogram_match_ties(const HIGHWAY_GRID_CONSTANT MatchArgs args, Level level,
                                     typename Order::Entry* entries) {
  using Key = typename Order::Key;
  const int part = blockIdx.x, row = level.row_of(part);
  level.total(part);
  __syncthreads();
  const uint32_t count = level.taking_part(row);
  if (threadIdx.x == 0 && level.is_first()) {
    assert_matchable(args, row, count, Quantiles(args, row).empty());
  }
  // A part's last splitter is the largest key, or its ties belong to the level before.
  if (threadIdx.x >= level.fan - 1) return;
  const int64_t ties = level.place_of(part, 2 * threadIdx.x + 1);
  if (level.starts[ties] == level.ends[ties]) return;
  result_in(entries[row * level.count + level.starts[ties]]) =
      result_for<ResultIn<typename Order::Entry>>(
          args, row, value_of_key<Order>(level.splitter<Key>(part, threadIdx.x)), level.ends[ties],
          count);
}

// The working memory of a chunk of long rows. Every buffer is [rows, count].
template <typename Entry>
struct Workspace {
  static constexpr int kMaxDepth = 16;

  Indices indices;            // of each sample in the first level's entries
  Entry* entries[kMaxDepth];  // for each level
  int depth;
  Entry* spare;  // for a bucket that overflows, unless ties are split

  HIGHWAY_INLINE Entry* last() const { return entries[depth - 1]; }
};

// An entry that splits ties tells its position. So such a bucket is sorted where it lies, and the
// index that leads to each entry is changed. Other entries stay, and search a sorted copy.
template <typename Order>
__device__ __noinline__ void match_overflow(const MatchArgs& args, const Level& level,
                                            const Workspace<typename Order::Entry>& workspace) {
  using Entry = typename Order::Entry;
  const Bucket own(level);
  Entry* bucket = workspace.last() + own.offset(level);
  const Entry* sorted = sorted_copy<Order>(
      bucket, own.count, Order::kSplit ? bucket : workspace.spare + own.offset(level));
  for (uint64_t at = threadIdx.x; at < own.count; at += blockDim.x) {
    const Entry entry = Order::kSplit ? sorted[at] : bucket[at];
    uint32_t rank = at + 1;
    if constexpr (Order::kSplit) {
      uint32_t* index = workspace.indices.of_row(own.row) + Order::position(entry);
      for (int depth = 1; depth < workspace.depth; ++depth) {
        index = reinterpret_cast<uint32_t*>(workspace.entries[depth - 1] + own.row * level.count +
                                            *index);
      }
      *index = own.start + at;
    } else {
      rank = first_where(0u, own.count, [&](uint32_t other) { return sorted[other] > entry; });
    }
    result_in(bucket[at]) = result_for<ResultIn<Entry>>(
        args, own.row, Order::value(entry), own.start + rank, level.taking_part(own.row));
  }
}

template <typename Order>
__global__ void __launch_bounds__(kMaxRankerThreads, kResidentRankers<Order>)
    histogram_match_buckets(
        const HIGHWAY_GRID_CONSTANT MatchArgs args, const HIGHWAY_GRID_CONSTANT Level level,
        const HIGHWAY_GRID_CONSTANT Workspace<typename Order::Entry> workspace) {
  const Bucket own(level);
  const uint32_t row_count = level.taking_part(own.row);
  if (own.count == 0) return;
  if (own.overflows()) return match_overflow<Order>(args, level, workspace);

  const Quantiles& quantiles = prepare_lookups(args, own.row, own.start, own.count);
  auto* bucket = workspace.last() + own.offset(level);
  prefetch_later_bucket(workspace.last(), level, own);
  Ranker<Order> ranker;
  uint32_t places[kBatchSize];
  group_bucket(ranker, level, bucket, own.count, places);
  const PackedPlaces packed(places);
  look_up(ranker, args, own.row, quantiles, own.start, row_count);
#pragma unroll
  for (int i = 0; i < kBatchSize; ++i) {
    const uint32_t at = i * blockDim.x + threadIdx.x;
    if (at < own.count) result_in(bucket[at]) = result_in(ranker.entry(packed[i]));
  }
}

constexpr int kGatherThreads = 512, kGatherTile = kBatchSize * kGatherThreads;

// A gather needs only the size of an entry, so orders of one size share a kernel.
template <typename Entry>
using Sized = std::conditional_t<sizeof(Entry) == sizeof(double2), double2, ResultIn<Entry>>;

// Fetches the results of a level's entries. They replace the indices in the level before's, or at
// the first level go to the output.
template <typename Entry>
__global__ void __launch_bounds__(kGatherThreads)
    histogram_gather(const HIGHWAY_GRID_CONSTANT MatchArgs args, Level level,
                     const HIGHWAY_GRID_CONSTANT Indices indices, Entry* entries) {
  const int row = level.row_of(blockIdx.y);
  uint32_t* const own = indices.of_row(row);
  entries += row * level.count;
  for_each_tile(level.span_of(blockIdx.y), kGatherTile, [&](int64_t first, int64_t end) {
    first += threadIdx.x;
    const auto place = [&](int i) {
      return own + first * indices.stride + i * kGatherThreads * indices.stride;
    };
    const int left = end - first;
    uint32_t sources[kBatchSize], present = 0;
    ResultIn<Entry> results[kBatchSize];
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) {
      sources[i] = i * kGatherThreads < left ? *place(i) : 0;
      present |= i * kGatherThreads < left ? 1u << i : 0;
    }
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) {
      if (present >> i & 1) results[i] = result_in(entries[sources[i]]);
    }
    if (level.is_first())
      return RowWriter(args, row).write(first, kGatherThreads, present, results);
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) {
      if (present >> i & 1) *reinterpret_cast<ResultIn<Entry>*>(place(i)) = results[i];
    }
  });
}

bool can_hold_indices(const View& output) {
  return output.type == Element::kFloat32 && output.samples.contiguous();
}

template <typename Order>
void match_long_rows(const MatchArgs& args, const Context& context) {
  using Entry = typename Order::Entry;
  const Samples& input = args.input;
  const int64_t samples = input.rows * input.count;
  const Partition<Order> partition(input, context);
  const int depth = partition.levels.size();
  const auto entries = context.allocate<Entry>((depth + (Order::kSplit ? 0 : 1)) * samples);
  const auto apart = context.allocate<uint32_t>(can_hold_indices(args.output) ? 0 : samples);
  const auto indices_in = [&](void* data, int stride) {
    return Indices{static_cast<uint32_t*>(data), {1, {}, {input.count * stride}}, 0, stride};
  };
  Workspace<Entry> workspace{.depth = depth, .spare = entries.get() + depth * samples};
  workspace.indices =
      can_hold_indices(args.output)
          ? Indices{static_cast<uint32_t*>(args.output.data), args.output.rows, input.first_row, 1}
          : indices_in(apart.get(), 1);
  const auto indices_of = [&](int level) {
    return level == 0 ? workspace.indices
                      : indices_in(workspace.entries[level - 1], sizeof(Entry) / 4);
  };

  for (int i = 0; i < depth; ++i) {
    const Level& level = partition.levels[i];
    const Entry* from = i > 0 ? workspace.entries[i - 1] : nullptr;
    workspace.entries[i] = entries.get() + i * samples;
    partition.count(level, from);
    Launch(input.rows * level.parts_in_row, level.total_threads(), context.stream)
        .run(histogram_match_ties<Order>, args, level, workspace.entries[i]);
    partition.scatter(level, {from, workspace.entries[i], /*sorted=*/nullptr, indices_of(i)});
  }
  const Level& last = partition.levels.back();
  const int threads = Ranker<Order>::most_threads(context);
  Launch(dim3(last.fan, input.rows * last.parts_in_row), threads, context.stream)
      .with_shared(Ranker<Order>::shared_bytes(threads))
      .run(histogram_match_buckets<Order>, args, last, workspace);
  for (int i = depth - 1; i >= 0; --i) {
    Launch(partition.blocks_for(partition.levels[i], kGatherTile), kGatherThreads, context.stream)
        .run(histogram_gather<Sized<Entry>>, args, partition.levels[i], indices_of(i),
             reinterpret_cast<Sized<Entry>*>(workspace.entries[i]));
  }
}

// The workspace takes at most twice the room of the input as float32, unless one row alone takes
// more.
template <typename Order>
int64_t long_rows_in_chunk(const MatchArgs& args, const Context& context) {
  const Samples& input = args.input;
  const PartitionShape shape = Partition<Order>::shape_for(input.count, context);
  const int64_t bytes = (shape.depth + (Order::kSplit ? 0 : 1)) * sizeof(typename Order::Entry) +
                        (can_hold_indices(args.output) ? 0 : 4);
  return std::clamp<int64_t>(std::min(input.rows * 8 / bytes, kChunkSamples / input.count), 1,
                             kMaxGridRows / shape.most_parts_in_row());
}

void rank_rows(const MatchArgs& args, const Context& context) {
  const Samples& input = args.input;
  // An entry must have room for its result, which a split one always has.
  const bool wide = is_wide(input.values.type) || (is_wide(args.output.type) && !args.split);
  dispatch_order<ValueOrder>(wide, args.split, [&](auto order) {
    using Order = decltype(order);
    const int threads = threads_for(input.count, Ranker<Order>::most_threads(context));
    const bool fits = input.count <= threads * kBatchSize;
    const int64_t most_rows = fits ? kMaxBlocks : long_rows_in_chunk<Order>(args, context);
    for (int64_t row = 0; row < input.rows; row += most_rows) {
      MatchArgs chunk = args;
      chunk.input = input.chunk(row, most_rows);
      if (fits) {
        Launch(chunk.input.rows, threads, context.stream)
            .with_shared(Ranker<Order>::shared_bytes(threads))
            .run(histogram_match_rows<Order>, chunk);
      } else {
        match_long_rows<Order>(chunk, context);
      }
    }
  });
}

}  // namespace

void match_exactly(const MatchArgs& args, const CudaContext& cuda_context) {
  const Context context(cuda_context);
  if (args.has_source()) return match_from_source(args, context);
  with_planar_rows(args, context, [&](const MatchArgs& planar) { rank_rows(planar, context); });
}

}  // namespace highway_ext::histogram::cuda
