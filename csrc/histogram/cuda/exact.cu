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
#include "histogram/cuda/lookup.cuh"
#include "histogram/cuda/partition.cuh"
#include "histogram/cuda/planar.cuh"
#include "histogram/cuda/sources.h"

namespace highway_ext::histogram::cuda {
namespace {

// Long rows go in chunks of about this many samples, which bounds the working memory.
constexpr int64_t kChunkSamples = 1 << 27;

template <typename Order>
__global__ void __launch_bounds__(Ranker<Order>::kMostThreads, Ranker<Order>::kResidentBlocks)
    histogram_match_rows(const HIGHWAY_GRID_CONSTANT MatchArgs args) {
  const Quantiles& quantiles = prepare_lookups(args, blockIdx.x, 0, args.input.count);
  Ranker<Order> ranker(args.input.count);
  spread_row(ranker, args.input, blockIdx.x, [&](const auto& batch) {
    const uint32_t absent = ~batch.taking_part & ((1u << batch.size) - 1);
    if (absent != 0)
      RowWriter(args, blockIdx.x).write(batch.first, batch.step, absent, batch.values);
  });
  ranker.find_ranks();
  typename Lookup<Order>::Results results;
  Lookup<Order>{args, quantiles, static_cast<int>(blockIdx.x), 0, ranker.count()}.run(ranker,
                                                                                      results);
  const RowWriter writer(args, blockIdx.x);
  ranker.each_batch([&](int first) {
    ResultIn<typename Order::Entry> batch[kBatchSize];
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) batch[i] = results[first + i];
    writer.write(ranker.position_of(first), kWarpSize, ranker.present >> first, batch);
  });
  if (threadIdx.x == 0) assert_matchable(args, blockIdx.x, ranker.count(), quantiles.empty());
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
__global__ void __launch_bounds__(Ranker<Order>::kMostThreads, Ranker<Order>::kResidentBlocks)
    histogram_match_buckets(
        const HIGHWAY_GRID_CONSTANT MatchArgs args, const HIGHWAY_GRID_CONSTANT Level level,
        const HIGHWAY_GRID_CONSTANT Workspace<typename Order::Entry> workspace) {
  const Bucket own(level);
  const uint32_t row_count = level.taking_part(own.row);
  if (own.count == 0) return;
  if (own.overflows<Order>()) return match_overflow<Order>(args, level, workspace);

  const Quantiles& quantiles = prepare_lookups(args, own.row, own.start, own.count);
  auto* bucket = workspace.last() + own.offset(level);
  prefetch_later_bucket(workspace.last(), level, own);
  Ranker<Order> ranker(own.count);
  spread_bucket(ranker, level, bucket, own);
  ranker.find_ranks();
  typename Lookup<Order>::Results results;
  Lookup<Order>{args, quantiles, own.row, own.start, row_count}.run(ranker, results);
  ranker.each([&](int i) {
    const int first = i / kBatchSize * kBatchSize;
    auto& entry = (bucket + ranker.position_of(first))[(i - first) * kWarpSize];
    if (ranker.has(ranker.present, i)) result_in(entry) = results[i];
  });
}

constexpr int kGatherThreads = 512, kGatherTile = kBatchSize * kGatherThreads;

// A gather needs only the size of an entry, so orders of one size share a kernel.
template <typename Entry>
using Sized = std::conditional_t<sizeof(Entry) == sizeof(double2), double2, ResultIn<Entry>>;

// Fetches the results of a level's entries. They replace the indices in the level before's, or at
// the first level go to the output.
template <typename Entry>
__global__ void __launch_bounds__(kGatherThreads, 2)
    histogram_gather(const HIGHWAY_GRID_CONSTANT MatchArgs args, Level level,
                     const HIGHWAY_GRID_CONSTANT Indices indices, Entry* entries) {
  const int row = level.row_of(blockIdx.y);
  uint32_t* const own = indices.of_row(row);
  entries += row * level.count;
  for_each_tile(level.span_of(blockIdx.y), kGatherTile, [&](int64_t first, int64_t end) {
    first += batch_start();
    uint32_t* const places = own + first * indices.stride;
    const auto place = [&](int i) { return places + i * kWarpSize * indices.stride; };
    const uint32_t present = batch_within(end - first);
    uint32_t sources[kBatchSize];
    ResultIn<Entry> results[kBatchSize];
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) sources[i] = present >> i & 1 ? *place(i) : 0;
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) {
      if (present >> i & 1) results[i] = result_in(entries[sources[i]]);
    }
    if (level.is_first()) return RowWriter(args, row).write(first, kWarpSize, present, results);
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
  const int threads = Ranker<Order>::threads_for(Ranker<Order>::capacity(context));
  Launch(Bucket::blocks_for(last, input.rows), threads, context.stream)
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
    const bool fits = input.count <= Ranker<Order>::capacity(context);
    const int64_t most_rows = fits ? kMaxBlocks : long_rows_in_chunk<Order>(args, context);
    for (int64_t row = 0; row < input.rows; row += most_rows) {
      MatchArgs chunk = args;
      chunk.input = input.chunk(row, most_rows);
      if (fits) {
        const int threads = Ranker<Order>::threads_for(input.count);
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
