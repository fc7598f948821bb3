// Turns the ranks of a block's items into results.
//
// The block goes through all its ranks in order, which is that of the reference's table, and leaves
// a value for each in the Ranker's shared memory. Each item then reads its own.
#pragma once

#include "histogram/cuda/partition.cuh"
#include "histogram/cuda/ranker.cuh"
#include "histogram/quantiles.h"

namespace highway_ext::histogram::cuda {

// Prefetches the part of the reference that the block will look up. One thread reads
// the row's summary for the block, which may use the result after its next barrier.
__device__ inline const Quantiles& prepare_lookups(const MatchArgs& args, int64_t row,
                                                   uint32_t rank, uint32_t count) {
  alignas(Quantiles) __shared__ char storage[sizeof(Quantiles)];
  if (is_in_last_warp()) {  // It has the fewest items.
    const Quantiles quantiles(args, row);
    for (uint32_t i = threadIdx.x % kWarpSize * 16; i < count; i += kWarpSize * 16) {
      ptx::prefetch_l2(quantiles.address_near(rank + i));
    }
    if (threadIdx.x == blockDim.x - 1) new (storage) Quantiles(quantiles);
  }
  return reinterpret_cast<const Quantiles&>(storage);
}

// Rounds a result now, if a float would round it twice.
template <typename Result>
__device__ __forceinline__ Result rounded_as(const MatchArgs& args, double result) {
  return sizeof(Result) == 4 && is_integer(args.output.type) ? rint(result) : result;
}

template <typename Result>
__device__ __forceinline__ Result finished_as(const MatchArgs& args, int row, double value,
                                              double matched) {
  return rounded_as<Result>(args, finished(args, args.strength_of(row), value, matched));
}

// Returns the result for a value. Of the `count` samples in its row, `rank` are less or equal.
template <typename Result>
__device__ __noinline__ Result result_for(const MatchArgs& args, int row, double value,
                                          uint32_t rank, uint32_t count) {
  const Quantiles quantiles(args, row);
  const double matched = quantiles.empty() ? value : quantiles.at(rank, count, args.split);
  return finished_as<Result>(args, row, value, matched);
}

template <typename Order>
class Lookup {
  using Block = Ranker<Order>;
  using Result = ResultIn<typename Order::Entry>;
  static constexpr int kItems = Block::kItems;

 public:
  using Results = Result[kItems];

  const MatchArgs& args;
  const Quantiles& quantiles;
  int row;
  uint32_t before;  // samples of the row that are smaller than all the items
  uint32_t count;   // of the row's samples

  __device__ __forceinline__ void run(const Block& ranker, Results& results) const {
    if (args.adjusts || quantiles.empty()) {
      Items items;
#pragma unroll
      for (int i = 0; i < kItems; ++i) {
        items.values[i] = Order::value(ranker.items[i]), items.ranks[i] = ranker.rank(i);
      }
      adjust(*this, items, ranker.present);
#pragma unroll
      for (int i = 0; i < kItems; ++i) results[i] = items.values[i];
      return;
    }
    Pairs pairs;
#pragma unroll
    for (int i = 0; i < kItems / 2; ++i) {
      pairs[i] = __byte_perm(ranker.rank(2 * i), ranker.rank(2 * i + 1), 0x5410);
    }
    const Result* matched = quantiles.can_read_off(count) && !quantiles.wide()
                                ? read_off(ranker, pairs)
                                : interpolate<Result>();
    ranker.each([&](int i) { results[i] = matched[rank_in(pairs, i)]; });
  }

 private:
  // Two ranks in each word leave registers for the interpolation.
  using Pairs = uint32_t[kItems / 2];
  __device__ static uint32_t rank_in(const Pairs& pairs, int item) {
    return pairs[item / 2] >> item % 2 * 16 & 0xffff;
  }

  struct Items {
    Result values[kItems];
    uint16_t ranks[kItems];
  };

  // Here and in `read_off`, the values are returned by rank, once the block has synchronised.
  template <typename Value>
  __device__ __forceinline__ const Value* interpolate() const {
    Value* const matched = dynamic_shared<Value>();
    __syncthreads();
#pragma unroll 1
    for (uint32_t rank = threadIdx.x + 1; rank <= Block::count(); rank += blockDim.x) {
      matched[rank] = rounded_as<Value>(args, quantiles.at(before + rank, count, Order::kSplit));
    }
    __syncthreads();
    return matched;
  }

  __device__ __forceinline__ const Result* read_off(const Block& ranker, const Pairs& pairs) const {
    // Floats fit where the bins were, which saves waiting until the entries are free.
    constexpr bool kInBins = sizeof(Result) == sizeof(float);
    Result* const matched =
        kInBins ? reinterpret_cast<Result*>(ranker.bins()) : dynamic_shared<Result>();
    __shared__ uint32_t queued;
    if (threadIdx.x == 0) queued = 0;
    if (!kInBins) __syncthreads();
    uint32_t unknown = 0;
    ranker.each_batch([&](int first) {
      const uint32_t start = ranker.position_of(first) + 1;
      float found[kBatchSize];
      unknown |= quantiles.read_off<kWarpSize>(before + start, before + ranker.count(),
                                               Order::kSplit, found)
                 << first;
#pragma unroll
      for (int i = 0; i < kBatchSize; ++i) matched[start + i * kWarpSize] = found[i];
    });
    if (!__syncthreads_or(unknown != 0) || Order::kSplit) return matched;

    if (__syncthreads_or(__popc(unknown) > kItems - kItems / 4)) unknown &= taken(ranker, pairs);

    // Even one tie in a hundred of the reference's samples would hold up most warps, so the ranks
    // that have to be interpolated wait in a queue, and are then done side by side.
    auto* const queue =
        kInBins ? dynamic_shared<uint16_t>() : reinterpret_cast<uint16_t*>(ranker.bins());
    if (unknown != 0) {
      uint32_t next = atomicAdd(&queued, __popc(unknown));
#pragma unroll 1
      for (; unknown != 0; unknown &= unknown - 1) {
        queue[next++] = ranker.position_of(__ffs(unknown) - 1) + 1;
      }
    }
    __syncthreads();
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < queued; i += blockDim.x) {
      const uint32_t rank = queue[i];
      matched[rank] = rounded_as<Result>(args, quantiles.at(before + rank, count, /*split=*/false));
    }
    __syncthreads();
    return matched;
  }

  // Returns a bit for each of the thread's positions, if an item has the rank that goes there.
  // Where the reference is full of ties the input mostly is too, and then few ranks are taken.
  __device__ __forceinline__ static uint32_t taken(const Block& ranker, const Pairs& pairs) {
    __shared__ uint32_t bitmap[kItems * Block::kMostThreads / kWarpSize + 1];
    for (uint32_t i = threadIdx.x; i < sizeof(bitmap) / sizeof(*bitmap); i += blockDim.x)
      bitmap[i] = 0;
    __syncthreads();
    ranker.each([&](int i) {
      const uint32_t rank = rank_in(pairs, i);
      atomicOr(bitmap + rank / kWarpSize, 1u << rank % kWarpSize);
    });
    __syncthreads();
    uint32_t bits = 0;
    ranker.each([&](int i) {
      const uint32_t rank = ranker.position_of(i) + 1;
      bits |= (bitmap[rank / kWarpSize] >> rank % kWarpSize & 1) << i;
    });
    return bits;
  }

  // For results that depend on the samples themselves, which they replace. It is out of line, with
  // the items in memory, so that the usual way keeps its registers.
  static __device__ __noinline__ void adjust(Lookup self, Items& items, uint32_t present) {
    const bool keeps = self.quantiles.empty();
    const double* matched = keeps ? nullptr : self.interpolate<double>();
#pragma unroll 1
    for (int i = 0; i < kItems; ++i) {
      if (!Block::has(present, i)) continue;
      Result& value = items.values[i];
      value =
          finished_as<Result>(self.args, self.row, value, keeps ? value : matched[items.ranks[i]]);
    }
  }
};

}  // namespace highway_ext::histogram::cuda
