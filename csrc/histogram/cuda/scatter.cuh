// Scatters a long row's samples to their classes.
//
// A block counts a tile in shared memory, reserves room with one atomic for each class, and groups
// the tile by class so that its stores are coalesced. With more classes it skips the grouping, and
// with tables too large for shared memory every sample reserves its own room.
#pragma once

#include "histogram/cuda/classes.cuh"

namespace highway_ext::histogram::cuda {

// Scatters the block's span into `entries`, the row's classes one after another. It calls
// placed(position, index in entries) for each sample that it stores. Without kTiesToo it does not
// store the samples of odd classes, and calls leave(batch, i, class) for those.
template <typename Order, bool kTiesToo, typename Placed, typename Leave>
__device__ __forceinline__ void scatter(const Samples& samples,
                                        const Classes<typename Order::Key>& classes,
                                        typename Order::Entry* entries, Placed placed,
                                        Leave leave) {
  using Entry = typename Order::Entry;
  const int64_t row = blockIdx.y;
  const Classifier<Order> classifier(classes, row);
  uint32_t* const cursors = classes.cursors + row * classes.size();
  uint32_t* const counters = classifier.counters();
  Entry* const staged = dynamic_shared<Entry>(classes.shared_bytes());
  uint32_t* const targets = reinterpret_cast<uint32_t*>(staged + kBatchSize * blockDim.x);
  uint32_t* const running = targets + kBatchSize * blockDim.x;
  constexpr int kStep = kTiesToo ? 1 : 2;
  const RowReader<typename Order::Real> reader(samples, row);

  Span::of_block(classes.span, samples.count).read(reader, [&](const auto& batch) {
    uint32_t found[kBatchSize], places[kBatchSize];
    classifier.classify(batch, found);
    const auto stored = [&](int i) { return i < batch.size && (kTiesToo || found[i] % 2 == 0); };
    const auto entry = [&](int i) {
      return Order::entry(batch.takes_part(i) ? batch.values[i] : NAN, batch.position(i));
    };
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) {
      if (i < batch.size && !stored(i)) leave(batch, i, found[i]);
    }
    if (!classes.local) {
#pragma unroll
      for (int i = 0; i < kBatchSize; ++i) {
        const uint32_t target = claim(cursors, found[i], stored(i));
        if (!stored(i)) continue;
        entries[target] = entry(i);
        placed(batch.position(i), target);
      }
      return;
    }

    uint32_t ties = 0;
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) ties |= found[i] % 2 << i;
    const uint32_t present = (1u << batch.size) - 1;
    claim_batch(counters, found, kTiesToo ? present : present & ~ties, kTiesToo ? ties : 0, places);
    __syncthreads();
    // Each count is replaced by the start of the room reserved for it. Several atomics are in
    // flight at once.
    const int stride = blockDim.x * kStep;
    for (int first = threadIdx.x * kStep; first < classes.size(); first += kBatchSize * stride) {
      uint32_t starts[kBatchSize] = {};
#pragma unroll
      for (int i = 0; i < kBatchSize && first + i * stride < classes.size(); ++i) {
        const uint32_t index = first + i * stride, count = counters[index];
        if (classes.staged) running[index / kStep] = count;
        if (count != 0) starts[i] = atomicAdd(cursors + index, count);
      }
#pragma unroll
      for (int i = 0; i < kBatchSize && first + i * stride < classes.size(); ++i) {
        counters[first + i * stride] = starts[i];
      }
    }
    classes.staged ? accumulate_in_place(running, classes.size() / kStep) : __syncthreads();
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) {
      if (!stored(i)) continue;
      const uint32_t target = counters[found[i]] + places[i];
      placed(batch.position(i), target);
      if (classes.staged) {
        const uint32_t place = running[found[i] / kStep] - 1 - places[i];
        staged[place] = entry(i), targets[place] = target;
      } else {
        entries[target] = entry(i);
      }
    }
    __syncthreads();
    for (int i = threadIdx.x * kStep; i < classes.size(); i += blockDim.x * kStep) counters[i] = 0;
    if (classes.staged) {
      const uint32_t count = running[classes.size() / kStep - 1];
#pragma unroll 4
      for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) entries[targets[i]] = staged[i];
    }
    __syncthreads();
  });
}

}  // namespace highway_ext::histogram::cuda
