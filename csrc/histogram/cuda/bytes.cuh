// Long rows of 8-bit samples that lie densely in memory, 16 at a load. One at a time, they would be
// bound by instructions and not by memory.
//
// A *picture* is kChannels adjacent rows whose samples are interleaved, as in an RGB photograph, or
// one contiguous row. A block takes a span of one picture, and keeps a table for each channel.
#pragma once

#include "common/cuda/numeric.cuh"
#include "histogram/bins.h"
#include "histogram/cuda/block.cuh"

namespace highway_ext::histogram::cuda {

inline constexpr int kByteValues = 256;
inline constexpr int kMaxChannels = 4;
inline constexpr int kByteThreads = 256;

// The channels of the samples' pictures, or zero if they are not laid out as pictures.
inline int channels_of(const Samples& samples) {
  const Indexer &rows = samples.values.rows, &along = samples.values.samples;
  const int64_t channels = along.strides[0];
  if (samples.mask.data != nullptr || along.dims != 1) return 0;
  if (channels == 1) return 1;
  const bool interleaved = channels > 1 && channels <= kMaxChannels && rows.strides[0] == 1 &&
                           rows.sizes[0] == channels && samples.first_row % channels == 0 &&
                           samples.rows % channels == 0;
  return interleaved ? static_cast<int>(channels) : 0;
}

template <typename Function>
void dispatch_channels(int channels, Function function) {
  if (channels == 1) function(std::integral_constant<int, 1>{});
  if (channels == 2) function(std::integral_constant<int, 2>{});
  if (channels == 3) function(std::integral_constant<int, 3>{});
  if (channels == 4) function(std::integral_constant<int, 4>{});
}

// Calls visit(channel * kByteValues + byte) for each byte of the block's span. With kStore, what
// that returns goes to the same place in `to`.
template <int kChannels, bool kStore, typename Visit>
__device__ __forceinline__ void walk_bytes(const Samples& samples, int64_t span_length, uint8_t* to,
                                           Visit visit) {
  constexpr int kSize = sizeof(uint4), kInFlight = 4, kStep = kSize * kByteThreads;
  const int64_t offset = samples.values.rows(samples.first_row + blockIdx.y * kChannels);
  const uint8_t* from = static_cast<const uint8_t*>(samples.values.data) + offset;
  const Span span = Span::of_block(span_length * kChannels, samples.count * kChannels);
  const int64_t misalignment = -reinterpret_cast<uintptr_t>(from + span.begin) % kSize;
  const int64_t begin = min(span.begin + misalignment, span.end);
  const int64_t end = begin + (span.end - begin) / kSize * kSize;

  const auto visit_one = [&](int64_t at) {
    const uint32_t result = visit(at % kChannels * kByteValues + from[at]);
    if (kStore) to[offset + at] = result;
  };
  if (span.begin + threadIdx.x < begin) visit_one(span.begin + threadIdx.x);
  if (end + threadIdx.x < span.end) visit_one(end + threadIdx.x);

  for (int64_t first = begin + kSize * threadIdx.x; first < end; first += kInFlight * kStep) {
    Vector<uint32_t, 4> words[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kStep < end) {
        words[i] = *reinterpret_cast<const Vector<uint32_t, 4>*>(from + first + i * kStep);
      }
    }
    uint32_t tables[kChannels];  // for the bytes from `first` on
#pragma unroll
    for (int i = 0; i < kChannels; ++i) tables[i] = (first + i) % kChannels * kByteValues;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kStep >= end) break;
      Vector<uint32_t, 4> results{};
#pragma unroll
      for (int byte = 0; byte < kSize; ++byte) {
        const uint32_t value = words[i][byte / 4] >> byte % 4 * 8 & 0xff;
        results[byte / 4] |= visit(tables[(i * kStep + byte) % kChannels] + value) << byte % 4 * 8;
      }
      if (kStore) {
        *reinterpret_cast<Vector<uint32_t, 4>*>(to + offset + first + i * kStep) = results;
      }
    }
  }
}

__device__ inline float value_of_byte(const BinRule& rule, int byte) {
  return rule.low < 0 ? static_cast<int8_t>(byte) : byte;
}

// `counts` is [rows, slots].
template <int kChannels>
__global__ void __launch_bounds__(kByteThreads)
    histogram_count_bytes(const HIGHWAY_GRID_CONSTANT Samples samples, BinRule rule, int64_t span,
                          uint32_t* counts) {
  static_assert(kByteThreads == kByteValues);
  __shared__ uint32_t own[kChannels * kByteValues];
  for (int channel = 0; channel < kChannels; ++channel) {
    own[channel * kByteValues + threadIdx.x] = 0;
  }
  __syncthreads();
  walk_bytes<kChannels, false>(samples, span, nullptr, [&](uint32_t index) {
    atomicAdd(own + index, 1u);
    return 0u;
  });
  __syncthreads();
  const float value = value_of_byte(rule, threadIdx.x);
  const int slot = slot_of_level(rule, value);
  for (int channel = 0; channel < kChannels && value != samples.nodata; ++channel) {
    const uint32_t count = own[channel * kByteValues + threadIdx.x];
    if (count != 0) {
      atomicAdd(counts + (blockIdx.y * kChannels + channel) * slot_count(rule) + slot, count);
    }
  }
}

// `running` and `ramps` are [rows, slots].
template <int kChannels>
__global__ void __launch_bounds__(kByteThreads)
    histogram_write_bytes(const HIGHWAY_GRID_CONSTANT MatchArgs args, BinRule rule, int64_t span,
                          const uint32_t* running, const Ramp* ramps) {
  __shared__ uint8_t results[kChannels * kByteValues];
  const float value = value_of_byte(rule, threadIdx.x);
#pragma unroll 1
  for (int channel = 0; channel < kChannels; ++channel) {
    const int64_t row = blockIdx.y * kChannels + channel, first = row * slot_count(rule);
    const BinMatcher matcher(args, rule, row, running + first);
    const double result = value == args.input.nodata
                              ? value
                              : finished<double>(args, args.strength_of(row), value,
                                                 matcher.by_level(ramps + first, value));
    uint8_t& place = results[channel * kByteValues + threadIdx.x];
    args.output.type == Element::kInt8 ? convert(result, reinterpret_cast<int8_t&>(place))
                                       : convert(result, place);
  }
  __syncthreads();
  walk_bytes<kChannels, true>(args.input, span, static_cast<uint8_t*>(args.output.data),
                              [&](uint32_t index) -> uint32_t { return results[index]; });
}

}  // namespace highway_ext::histogram::cuda
