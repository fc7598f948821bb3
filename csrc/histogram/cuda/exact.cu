// Exact matching: each sample's rank in its row is looked up in the reference.
//
// A short row is read, ranked, looked up and written by one block. A long one is dealt into
// *slots*, bucket after bucket, and each sample's slot is noted. A block then replaces a bucket's
// entries with their results, and a last pass gathers those. Scattering them instead would write
// all over the row, while the gather reads each bucket from front to back. Samples that equal a
// splitter share one slot, which is looked up once.
//
// Every sample is read before anything is written in its place, so the output may be the input.
#include "histogram/cuda/bucket.cuh"
#include "histogram/cuda/deal.cuh"
#include "histogram/cuda/partition.cuh"
#include "histogram/quantiles.h"

namespace highway_ext::histogram::cuda {
namespace {

// Long rows go in chunks of about this many samples, which bounds the working memory.
constexpr int64_t kChunkSamples = 1 << 27;

// The lookups come last, but the trips to memory that they need can start first. One thread reads
// the row's summary for the block, which may use the result after its next barrier.
__device__ const Quantiles& prepare_lookups(const MatchArgs& args, int64_t row, uint32_t rank,
                                            uint32_t count) {
  alignas(Quantiles) __shared__ char storage[sizeof(Quantiles)];
  // The first warp has the sampling to do.
  if (threadIdx.x >= blockDim.x - kWarpSize) {
    const Quantiles quantiles(args, row);
    for (uint32_t i = threadIdx.x % kWarpSize * 16; i < count; i += kWarpSize * 16) {
      ptx::prefetch_l2(quantiles.address_near(rank + i));
    }
    if (threadIdx.x == blockDim.x - 1) new (storage) Quantiles(quantiles);
  }
  return reinterpret_cast<const Quantiles&>(storage);
}

// A value's result, if `rank` of the `count` samples in its row are at most it.
__device__ double result_for(const MatchArgs& args, int64_t row, double value, uint32_t rank,
                             uint32_t count) {
  const Quantiles quantiles(args, row);
  return finished(args, value, quantiles.empty() ? value : quantiles.at(rank, count, args.split));
}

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
  if (batch.taking_part != (1u << batch.size) - 1) {
    const RowWriter writer(args, blockIdx.x);
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) {
      if (i < batch.size && !batch.takes_part(i)) writer.write(batch.position(i), batch.values[i]);
    }
  }
  look_up(ranker, args, quantiles, 0, ranker.count());
  const RowWriter writer(args, blockIdx.x);
#pragma unroll
  for (int i = 0; i < kBatchSize; ++i) {
    if (batch.takes_part(i)) writer.write(i * blockDim.x + threadIdx.x, ranker.result(places[i]));
  }
  if (quantiles.empty() && __syncthreads_or(batch.taking_part != 0) && threadIdx.x == 0) {
    assert_may_keep(args, blockIdx.x);
  }
}

// The working memory of a chunk of long rows.
template <typename Order>
struct Slots {
  typename Order::Entry* entries;  // [rows, count]; each later holds a result in its place
  uint32_t* notes;  // [rows, count]: each sample's slot. Null to keep them in the output.

  __device__ typename Order::Entry* of_row(const MatchArgs& args, int64_t row) const {
    return entries + row * args.input.count;
  }

  __device__ uint32_t* notes_of_row(const MatchArgs& args, int64_t row) const {
    if (notes != nullptr) return notes + row * args.input.count;
    return static_cast<uint32_t*>(args.output.data) + args.output.rows(args.input.first_row + row);
  }

  __device__ static double& result(typename Order::Entry& entry) {
    return reinterpret_cast<double&>(entry);
  }
};

// Totals the classes, and puts each odd one's result in its first slot.
template <typename Order>
__global__ void __launch_bounds__(kMaxThreads)
    histogram_match_ties(const HIGHWAY_GRID_CONSTANT MatchArgs args,
                         Classes<typename Order::Key> classes, Slots<Order> slots) {
  const int64_t row = blockIdx.x;
  classes.total(row);
  const uint32_t* ends = classes.ends_of(row);
  for (int i = threadIdx.x; i < classes.splitter_count - 1; i += blockDim.x) {
    if (ends[2 * i + 1] == ends[2 * i]) continue;
    const double value = value_of_key<Order>(classes.splitters[row * classes.splitter_count + i]);
    slots.result(slots.of_row(args, row)[ends[2 * i]]) =
        result_for(args, row, value, ends[2 * i + 1], classes.taking_part(row));
  }
  if (threadIdx.x == 0 && Quantiles(args, row).empty() && classes.taking_part(row) > 0) {
    assert_may_keep(args, row);
  }
}

template <typename Order>
__global__ void __launch_bounds__(kMaxThreads)
    histogram_deal_samples(const HIGHWAY_GRID_CONSTANT MatchArgs args,
                           Classes<typename Order::Key> classes, Slots<Order> slots) {
  const int64_t row = blockIdx.y;
  auto* entries = slots.of_row(args, row);
  uint32_t* notes = slots.notes_of_row(args, row);
  deal<Order, /*kTiesToo=*/false>(
      args.input, classes, entries,
      [&](uint32_t position, uint32_t slot) { notes[position] = slot; },
      [&](const auto& batch, int i, uint32_t found) {
        uint32_t slot = classes.start_of(row, found);
        if (!batch.takes_part(i)) {
          // It is its own result, which needs a slot of its own.
          slot = atomicAdd(classes.cursors + row * classes.size() + classes.absent_class(), 1u);
          slots.result(entries[slot]) = batch.values[i];
        }
        notes[batch.position(i)] = slot;
      });
}

// Sorting moves the entries, so each sample's note is changed to the last slot of its run.
template <typename Order>
__device__ __noinline__ void match_overflow(const MatchArgs& args, const Slots<Order> slots,
                                            uint32_t start, uint32_t count, uint32_t row_count) {
  const int64_t row = blockIdx.y;
  auto* bucket = slots.of_row(args, row) + start;
  sort_in_place<Order>(bucket, count);
  for (uint64_t at = threadIdx.x; at < count; at += blockDim.x) {
    const auto entry = bucket[at];
    const uint32_t end = first_where<uint32_t>(
        at, count, [&](uint32_t other) { return Order::key(bucket[other]) > Order::key(entry); });
    slots.notes_of_row(args, row)[Order::position(entry)] = start + end - 1;
  }
  __syncthreads();
  for (uint64_t at = threadIdx.x; at < count; at += blockDim.x) {
    slots.result(bucket[at]) =
        result_for(args, row, Order::value(bucket[at]), start + at + 1, row_count);
  }
}

template <typename Order>
__global__ void __launch_bounds__(kMaxRankerThreads, 2)
    histogram_match_buckets(const HIGHWAY_GRID_CONSTANT MatchArgs args,
                            Classes<typename Order::Key> classes, Slots<Order> slots) {
  const int64_t row = blockIdx.y;
  const uint32_t start = classes.start_of(row, 2 * blockIdx.x),
                 row_count = classes.taking_part(row);
  const uint32_t count = classes.ends_of(row)[2 * blockIdx.x] - start;
  if (count == 0) return;
  if (count > kBatchSize * blockDim.x) return match_overflow(args, slots, start, count, row_count);

  const Quantiles& quantiles = prepare_lookups(args, row, start, count);
  auto* bucket = slots.of_row(args, row) + start;
  prefetch_later_bucket(slots.entries, gridDim.y * args.input.count, bucket - slots.entries, count);
  Ranker<Order> ranker;
  uint32_t places[kBatchSize];
  group_bucket(ranker, classes, bucket, count, places);
  look_up(ranker, args, quantiles, start, row_count);
#pragma unroll
  for (int i = 0; i < kBatchSize; ++i) {
    const uint32_t at = i * blockDim.x + threadIdx.x;
    if (at < count) slots.result(bucket[at]) = ranker.result(places[i]);
  }
}

constexpr int kGatherThreads = 512;

template <typename Order>
__global__ void __launch_bounds__(kGatherThreads)
    histogram_gather(const HIGHWAY_GRID_CONSTANT MatchArgs args, Slots<Order> slots) {
  const uint32_t* notes = slots.notes_of_row(args, blockIdx.y);
  auto* entries = slots.of_row(args, blockIdx.y);
  const int64_t first = int64_t{blockIdx.x} * kBatchSize * kGatherThreads + threadIdx.x;
  const auto exists = [&](int i) { return first + i * kGatherThreads < args.input.count; };
  uint32_t noted[kBatchSize];
  double results[kBatchSize];
#pragma unroll
  for (int i = 0; i < kBatchSize; ++i) noted[i] = exists(i) ? notes[first + i * kGatherThreads] : 0;
#pragma unroll
  for (int i = 0; i < kBatchSize; ++i) results[i] = slots.result(entries[noted[i]]);
  const RowWriter writer(args, blockIdx.y);
#pragma unroll
  for (int i = 0; i < kBatchSize; ++i) {
    if (exists(i)) writer.write(first + i * kGatherThreads, results[i]);
  }
}

bool can_hold_notes(const View& output) {
  return output.type == Element::kFloat32 && output.samples.contiguous();
}

template <typename Order>
void match_long_rows(const MatchArgs& args, const Context& context) {
  const Samples& input = args.input;
  const Partition<Order> partition(input, context);
  const auto& classes = partition.classes;
  const auto entries = context.allocate<typename Order::Entry>(input.rows * input.count);
  const auto notes =
      can_hold_notes(args.output) ? nullptr : context.allocate<uint32_t>(input.rows * input.count);
  const Slots<Order> slots{entries.get(), notes.get()};
  Launch(input.rows, threads_for(int64_t{4} * classes.size(), kMaxThreads), context.stream)
      .run(histogram_match_ties<Order>, args, classes, slots);
  Launch(partition.blocks, partition.threads, context.stream)
      .with_shared(partition.dealing_bytes)
      .run(histogram_deal_samples<Order>, args, classes, slots);
  const int threads = Ranker<Order>::most_threads(context);
  Launch(dim3(classes.splitter_count, input.rows), threads, context.stream)
      .with_shared(Ranker<Order>::shared_bytes(threads))
      .run(histogram_match_buckets<Order>, args, classes, slots);
  Launch(dim3(ceil_div(input.count, kBatchSize * kGatherThreads), input.rows), kGatherThreads,
         context.stream)
      .run(histogram_gather<Order>, args, slots);
}

}  // namespace

void match_exactly(const MatchArgs& args, const CudaContext& cuda_context) {
  const Context context(cuda_context);
  const Samples& input = args.input;
  dispatch_order(is_wide(input.values.type), args.split, [&](auto order) {
    using Order = decltype(order);
    const int threads = threads_for(input.count, Ranker<Order>::most_threads(context));
    const bool fits = input.count <= threads * kBatchSize;
    // Slots take at most twice the room of the input as float32, unless one row alone takes more.
    const int64_t affordable =
        input.rows * 8 / (sizeof(typename Order::Entry) + (can_hold_notes(args.output) ? 0 : 4));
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
