// Exact matching: each sample's rank in its row is looked up in the reference.
//
// A short row is read, ranked, looked up and written by one block. A long row is scattered into a
// workspace, bucket after bucket, and each sample's index there is recorded. A block then replaces
// a bucket's entries with their results, and a last pass gathers those into the output. Writing
// each bucket's results directly would touch memory all over the row, while the gather reads each
// bucket from front to back. Samples that equal a splitter share one entry and one lookup.
//
// Every sample is read before anything is written in its place, so the output may be the input.
#include "histogram/cuda/bucket.cuh"
#include "histogram/cuda/partition.cuh"
#include "histogram/cuda/scatter.cuh"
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

// Returns the result for a value. Of the `count` samples in its row, `rank` are less or equal.
__device__ double result_for(const MatchArgs& args, int64_t row, double value, uint32_t rank,
                             uint32_t count, bool split) {
  const Quantiles quantiles(args, row);
  return finished(args, value, quantiles.empty() ? value : quantiles.at(rank, count, split));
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
__device__ __forceinline__ void look_up(const Ranker<Order>& ranker, const MatchArgs& args,
                                        const Quantiles& quantiles, uint32_t before,
                                        uint32_t count) {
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
  const auto finish = [&](uint32_t place, double matched) {
    ranker.result(place) = args.adjusts ? finished(args, original(place), matched) : matched;
  };
  // Even one tie in a hundred of the reference's samples would hold up most warps, so the lookups
  // that have to interpolate wait in a queue, and are then done side by side.
  uint32_t* const queue = ranker.scratch();
#pragma unroll
  for (int round = 0; round < kBatchSize / kAtOnce; ++round) {
    const uint32_t first = round * kAtOnce * blockDim.x + threadIdx.x;
    if (first >= total) break;
    double matched[kAtOnce];
    const uint32_t known = quantiles.read_off(ranks[round], count, Order::kSplit, matched);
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
  __syncthreads();
  if (queued == 0) return;
  for (uint32_t i = threadIdx.x; i < queued; i += blockDim.x) {
    const uint32_t place = queue[i] >> 16, rank = before + (queue[i] & 0xffff);
    finish(place, quantiles.empty() ? original(place) : quantiles.at(rank, count, Order::kSplit));
  }
  __syncthreads();
}

template <typename Order>
__global__ void __launch_bounds__(kMaxRankerThreads, 2)
    histogram_match_rows(const HIGHWAY_GRID_CONSTANT MatchArgs args) {
  const Quantiles& quantiles = prepare_lookups(args, blockIdx.x, 0, args.input.count);
  Ranker<Order> ranker;
  uint32_t places[kBatchSize];
  const auto batch = group_row(ranker, args.input, blockIdx.x, places);
  const PackedPlaces packed(places);
  if (batch.taking_part != (1u << batch.size) - 1) {
    const RowWriter writer(args, blockIdx.x);
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) {
      if (i < batch.size && !batch.takes_part(i)) writer.write(batch.position(i), batch.values[i]);
    }
  }
  // The lookups reuse the memory that holds the count.
  __shared__ uint32_t count;
  if (threadIdx.x == 0) count = ranker.count();
  look_up(ranker, args, quantiles, 0, ranker.count());
  const RowWriter writer(args, blockIdx.x);
#pragma unroll
  for (int i = 0; i < kBatchSize; ++i) {
    if (batch.takes_part(i)) writer.write(i * blockDim.x + threadIdx.x, ranker.result(packed[i]));
  }
  if (threadIdx.x == 0) assert_matchable(args, blockIdx.x, count, quantiles.empty());
}

// The working memory of a chunk of long rows.
template <typename Entry>
struct Workspace {
  Entry* entries;     // [rows, count]; each is later replaced by its result
  uint32_t* indices;  // [rows, count]: each sample's index in `entries`, or null if the output
                      // holds these.

  __device__ Entry* of_row(const MatchArgs& args, int64_t row) const {
    return entries + row * args.input.count;
  }

  __device__ uint32_t* indices_of_row(const MatchArgs& args, int64_t row) const {
    if (indices != nullptr) return indices + row * args.input.count;
    return static_cast<uint32_t*>(args.output.data) + args.output.rows(args.input.first_row + row);
  }
};

template <typename Entry>
__device__ double& result_in(Entry& entry) {
  return reinterpret_cast<double&>(entry);
}

// `splitters` holds the keys of the order that `args` asks for.
__device__ double value_of_splitter(const MatchArgs& args, const void* splitters, int64_t index) {
  const auto value = [&](auto order) -> double {
    using Order = decltype(order);
    return value_of_key<Order>(static_cast<const typename Order::Key*>(splitters)[index]);
  };
  if (is_wide(args.input.values.type)) {
    return args.split ? value(SplitOrder<double>{}) : value(KeepOrder<double>{});
  }
  return args.split ? value(SplitOrder<float>{}) : value(KeepOrder<float>{});
}

// Totals the classes, and puts the result for each splitter's ties in their first entry.
__global__ void __launch_bounds__(kMaxThreads)
    histogram_match_ties(const HIGHWAY_GRID_CONSTANT MatchArgs args, ClassCounts classes,
                         const void* splitters, char* entries, int entry_bytes) {
  const int64_t row = blockIdx.x;
  classes.total(row);
  const uint32_t* ends = classes.ends_of(row);
  for (int i = threadIdx.x; i < classes.splitter_count - 1; i += blockDim.x) {
    if (ends[2 * i + 1] == ends[2 * i]) continue;
    const double value = value_of_splitter(args, splitters, row * classes.splitter_count + i);
    result_in(entries[(row * args.input.count + ends[2 * i]) * entry_bytes]) =
        result_for(args, row, value, ends[2 * i + 1], classes.taking_part(row), args.split);
  }
  if (threadIdx.x == 0) {
    assert_matchable(args, row, classes.taking_part(row), Quantiles(args, row).empty());
  }
}

template <typename Order>
__global__ void __launch_bounds__(kMaxThreads)
    histogram_scatter_samples(const HIGHWAY_GRID_CONSTANT MatchArgs args,
                              Classes<typename Order::Key> classes,
                              Workspace<typename Order::Entry> workspace) {
  const int64_t row = blockIdx.y;
  auto* entries = workspace.of_row(args, row);
  uint32_t* indices = workspace.indices_of_row(args, row);
  scatter<Order, /*kTiesToo=*/false>(
      args.input, classes, entries,
      [&](uint32_t position, uint32_t index) { indices[position] = index; },
      [&](const auto& batch, int i, uint32_t found) {
        uint32_t index = classes.start_of(row, found);
        if (!batch.takes_part(i)) {
          // A sample that takes no part is its own result, so it needs an entry of its own.
          index = atomicAdd(classes.cursors + row * classes.size() + classes.absent_class(), 1u);
          result_in(entries[index]) = batch.values[i];
        }
        indices[batch.position(i)] = index;
      });
}

// Sorting moves the entries, so each sample's index is changed to the last of its run of ties.
template <typename Order>
__device__ __noinline__ void match_overflow(const MatchArgs& args,
                                            const Workspace<typename Order::Entry> workspace,
                                            uint32_t start, uint32_t count, uint32_t row_count) {
  const int64_t row = blockIdx.y;
  auto* bucket = workspace.of_row(args, row) + start;
  sort_in_place<Order>(bucket, count);
  for (uint64_t at = threadIdx.x; at < count; at += blockDim.x) {
    const auto entry = bucket[at];
    const uint32_t end = first_where<uint32_t>(
        at, count, [&](uint32_t other) { return Order::key(bucket[other]) > Order::key(entry); });
    workspace.indices_of_row(args, row)[Order::position(entry)] = start + end - 1;
  }
  __syncthreads();
  for (uint64_t at = threadIdx.x; at < count; at += blockDim.x) {
    result_in(bucket[at]) =
        result_for(args, row, Order::value(bucket[at]), start + at + 1, row_count, Order::kSplit);
  }
}

template <typename Order>
__global__ void __launch_bounds__(kMaxRankerThreads, 2)
    histogram_match_buckets(const HIGHWAY_GRID_CONSTANT MatchArgs args,
                            Classes<typename Order::Key> classes,
                            Workspace<typename Order::Entry> workspace) {
  const int64_t row = blockIdx.y;
  const uint32_t start = classes.start_of(row, 2 * blockIdx.x),
                 row_count = classes.taking_part(row);
  const uint32_t count = classes.ends_of(row)[2 * blockIdx.x] - start;
  if (count == 0) return;
  if (count > kBatchSize * blockDim.x) {
    return match_overflow<Order>(args, workspace, start, count, row_count);
  }

  const Quantiles& quantiles = prepare_lookups(args, row, start, count);
  auto* bucket = workspace.of_row(args, row) + start;
  prefetch_later_bucket(workspace.entries, gridDim.y * args.input.count, bucket - workspace.entries,
                        count);
  Ranker<Order> ranker;
  uint32_t places[kBatchSize];
  group_bucket(ranker, classes, bucket, count, places);
  const PackedPlaces packed(places);
  look_up(ranker, args, quantiles, start, row_count);
#pragma unroll
  for (int i = 0; i < kBatchSize; ++i) {
    const uint32_t at = i * blockDim.x + threadIdx.x;
    if (at < count) result_in(bucket[at]) = ranker.result(packed[i]);
  }
}

constexpr int kGatherThreads = 512;

// The gather needs only the size of an entry, so orders of one size share a kernel.
template <typename Order>
using Result = std::conditional_t<sizeof(typename Order::Entry) == sizeof(double), double, double2>;

template <typename Entry>
__global__ void __launch_bounds__(kGatherThreads)
    histogram_gather(const HIGHWAY_GRID_CONSTANT MatchArgs args, Workspace<Entry> workspace) {
  const uint32_t* indices = workspace.indices_of_row(args, blockIdx.y);
  auto* entries = workspace.of_row(args, blockIdx.y);
  const int64_t first = int64_t{blockIdx.x} * kBatchSize * kGatherThreads + threadIdx.x;
  const auto exists = [&](int i) { return first + i * kGatherThreads < args.input.count; };
  uint32_t sources[kBatchSize];
  double results[kBatchSize];
#pragma unroll
  for (int i = 0; i < kBatchSize; ++i)
    sources[i] = exists(i) ? indices[first + i * kGatherThreads] : 0;
#pragma unroll
  for (int i = 0; i < kBatchSize; ++i) results[i] = result_in(entries[sources[i]]);
  const RowWriter writer(args, blockIdx.y);
#pragma unroll
  for (int i = 0; i < kBatchSize; ++i) {
    if (exists(i)) writer.write(first + i * kGatherThreads, results[i]);
  }
}

bool can_hold_indices(const View& output) {
  return output.type == Element::kFloat32 && output.samples.contiguous();
}

template <typename Order>
void match_long_rows(const MatchArgs& args, const Context& context) {
  const Samples& input = args.input;
  const auto partition = partition_for<Order>(input, context);
  const auto& classes = partition.classes;
  const auto entries = context.allocate<typename Order::Entry>(input.rows * input.count);
  const auto indices = can_hold_indices(args.output)
                           ? nullptr
                           : context.allocate<uint32_t>(input.rows * input.count);
  const Workspace<typename Order::Entry> workspace{entries.get(), indices.get()};
  Launch(input.rows, threads_for(int64_t{4} * classes.size(), kMaxThreads), context.stream)
      .run(histogram_match_ties, args, ClassCounts(classes), classes.splitters,
           reinterpret_cast<char*>(workspace.entries), int{sizeof(typename Order::Entry)});
  Launch(partition.blocks, partition.threads, context.stream)
      .with_shared(partition.scatter_bytes)
      .run(histogram_scatter_samples<Order>, args, classes, workspace);
  const int threads = Ranker<Order>::most_threads(context);
  Launch(dim3(classes.splitter_count, input.rows), threads, context.stream)
      .with_shared(Ranker<Order>::shared_bytes(threads))
      .run(histogram_match_buckets<Order>, args, classes, workspace);
  Launch(dim3(ceil_div(input.count, kBatchSize * kGatherThreads), input.rows), kGatherThreads,
         context.stream)
      .run(histogram_gather<Result<Order>>, args,
           Workspace<Result<Order>>{reinterpret_cast<Result<Order>*>(workspace.entries),
                                    workspace.indices});
}

}  // namespace

void match_exactly(const MatchArgs& args, const CudaContext& cuda_context) {
  const Context context(cuda_context);
  const Samples& input = args.input;
  dispatch_order(is_wide(input.values.type), args.split, [&](auto order) {
    using Order = decltype(order);
    const int threads = threads_for(input.count, Ranker<Order>::most_threads(context));
    const bool fits = input.count <= threads * kBatchSize;
    // The workspace takes at most twice the room of the input as float32, unless one row alone
    // takes more.
    const int64_t affordable =
        input.rows * 8 / (sizeof(typename Order::Entry) + (can_hold_indices(args.output) ? 0 : 4));
    const int64_t most_rows =
        fits ? kMaxBlocks
             : std::clamp<int64_t>(std::min(affordable, kChunkSamples / input.count), 1,
                                   kMaxGridRows);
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

}  // namespace highway_ext::histogram::cuda
