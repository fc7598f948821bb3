// Exact matching: each sample's rank in its row is looked up in the reference.
//
// A short row is read, ranked, looked up and written by one block. A long one is dealt into
// buckets, and a block does the same for each. Samples that equal a splitter never move: their
// class's result is looked up once, and written as the row is dealt.
//
// Every sample is read before its own result is written, and never after, so the output may be the
// input.
#include "histogram/cuda/partition.cuh"
#include "histogram/quantiles.h"

namespace highway_ext::histogram::cuda {
namespace {

// Long rows go in chunks of about this many samples, which bounds the working memory.
constexpr int64_t kChunkSamples = 1 << 26;

template <typename Order>
__global__ void __launch_bounds__(kMaxRankerThreads, 2)
    histogram_match_rows(HIGHWAY_ARGUMENT MatchArgs args) {
  Ranker<Order> ranker;
  uint32_t places[kBatchSize];
  const auto batch = group_row(ranker, args.input, blockIdx.x, places);
  const Quantiles quantiles(args, blockIdx.x);
  const uint32_t count = quantiles.empty() ? 0 : ranker.count();

  // Lookups go in the order of the places, which is nearly that of the reference's table. Each
  // result then takes its entry's room, for the thread that read the sample to write.
  static_assert(sizeof(typename Order::Entry) >= sizeof(double));
  double* results = reinterpret_cast<double*>(&ranker.entry(0));
  for (uint32_t place = threadIdx.x; place < count; place += blockDim.x) {
    ranker.scratch(place) = ranker.template rank</*kStable=*/false>(place);
  }
  __syncthreads();
#pragma unroll 2
  for (uint32_t place = threadIdx.x; place < count; place += blockDim.x) {
    results[place] = quantiles.at(ranker.scratch(place), count, Order::kSplit);
  }
  __syncthreads();

  const RowWriter writer(args, blockIdx.x);
#pragma unroll
  for (int i = 0; i < kBatchSize; ++i) {
    if (i >= batch.size) break;
    const double value = batch.values[i];
    const bool matched = count > 0 && batch.takes_part(i);
    writer.write(batch.position(i), matched ? writer.blend(value, results[places[i]]) : value);
  }
}

// Also looks up each odd class, into `tie_results`: [rows, splitters].
template <typename Order>
__global__ void __launch_bounds__(kMaxThreads)
    histogram_match_ties(HIGHWAY_ARGUMENT MatchArgs args, Classes<typename Order::Key> classes,
                         double* tie_results) {
  const int64_t row = blockIdx.x;
  uint32_t* ends = classes.ends_of(row);
  accumulate_in_place(ends, classes.size());
  const Quantiles quantiles(args, row);
  for (int i = threadIdx.x; i < classes.splitter_count - 1; i += blockDim.x) {
    if (quantiles.empty() || ends[2 * i + 1] == ends[2 * i]) continue;
    tie_results[row * classes.splitter_count + i] =
        quantiles.at(ends[2 * i + 1], classes.taking_part(row), Order::kSplit);
  }
}

template <typename Order>
__global__ void __launch_bounds__(kMaxThreads)
    histogram_deal_samples(HIGHWAY_ARGUMENT MatchArgs args, Classes<typename Order::Key> classes,
                           const double* tie_results, typename Order::Entry* entries) {
  const int64_t row = blockIdx.y;
  const RowWriter writer(args, row);
  const bool matching = !Quantiles(args, row).empty();
  tie_results += row * classes.splitter_count;
  deal<Order, /*kTiesToo=*/false>(
      args.input, classes, entries + row * args.input.count,
      [&](const auto& batch, int i, uint32_t found) {
        const double value = batch.values[i];
        const bool matched = matching && batch.takes_part(i);
        writer.write(batch.position(i),
                     matched ? writer.blend(value, tie_results[found / 2]) : value);
      });
}

template <typename Order>
__global__ void __launch_bounds__(kMaxRankerThreads, 2)
    histogram_match_buckets(HIGHWAY_ARGUMENT MatchArgs args, Classes<typename Order::Key> classes,
                            typename Order::Entry* entries) {
  const int64_t row = blockIdx.y;
  const uint32_t start = classes.start_of(row, 2 * blockIdx.x);
  const uint32_t count = classes.ends_of(row)[2 * blockIdx.x] - start;
  if (count == 0) return;
  auto* bucket = entries + row * args.input.count + start;
  const bool fits = count <= kBatchSize * blockDim.x;
  Ranker<Order> ranker;
  fits ? group_bucket(ranker, classes, bucket, count) : sort_in_place<Order>(bucket, count);

  const Quantiles quantiles(args, row);
  const RowWriter writer(args, row);
  const uint32_t row_count = classes.taking_part(row);
  for (uint64_t next = threadIdx.x; next < count; next += blockDim.x) {
    const uint32_t place = next;
    const auto entry = fits ? ranker.entry(place) : bucket[place];
    const uint32_t rank = fits ? ranker.template rank</*kStable=*/false>(place)
                               : first_where(place, count, [&](uint32_t other) {
                                   return Order::key(bucket[other]) > Order::key(entry);
                                 });
    double value = Order::value(entry);
    if (!quantiles.empty()) {
      value = writer.blend(value, quantiles.at(start + rank, row_count, Order::kSplit));
    }
    writer.write(Order::position(entry), value);
  }
}

template <typename Order>
void match_long_rows(const MatchArgs& args, const Context& context) {
  const Samples& input = args.input;
  const Partition<Order> partition(input, context);
  const auto& classes = partition.classes;
  const auto tie_results = context.allocate<double>(input.rows * classes.splitter_count);
  const auto entries = context.allocate<typename Order::Entry>(input.rows * input.count);
  Launch(input.rows, threads_for(int64_t{4} * classes.size(), kMaxThreads), context.stream)
      .run(histogram_match_ties<Order>, args, classes, tie_results.get());
  Launch(partition.blocks, partition.threads, context.stream)
      .with_shared(partition.dealing_bytes)
      .run(histogram_deal_samples<Order>, args, classes, tie_results.get(), entries.get());
  const int threads = Ranker<Order>::most_threads(context);
  Launch(dim3(classes.splitter_count, input.rows), threads, context.stream)
      .with_shared(threads * Ranker<Order>::kBytesPerThread)
      .run(histogram_match_buckets<Order>, args, classes, entries.get());
}

}  // namespace

void match_exactly(const MatchArgs& args, const Context& context) {
  const Samples& input = args.input;
  dispatch_order(is_wide(input.values.type), args.split, [&](auto order) {
    using Order = decltype(order);
    const int threads = threads_for(input.count, Ranker<Order>::most_threads(context));
    const bool fits = input.count <= threads * kBatchSize;
    // Entries take at most twice the room of the input as float32, unless one row alone takes more.
    const int64_t affordable = input.rows * 8 / sizeof(typename Order::Entry);
    const int64_t most_rows =
        fits ? kMaxBlocks
             : std::clamp<int64_t>(std::min(affordable, kChunkSamples / input.count), 1,
                                   kMaxGridRows);
    for (int64_t row = 0; row < input.rows; row += most_rows) {
      MatchArgs chunk = args;
      chunk.input = input.chunk(row, most_rows);
      if (fits) {
        Launch(chunk.input.rows, threads, context.stream)
            .with_shared(threads * Ranker<Order>::kBytesPerThread)
            .run(histogram_match_rows<Order>, chunk);
      } else {
        match_long_rows<Order>(chunk, context);
      }
    }
  });
}

}  // namespace highway_ext::histogram::cuda
