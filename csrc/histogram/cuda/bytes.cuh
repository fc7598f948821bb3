// Contiguous rows of 8-bit samples, 16 at a load. One at a time, they would be bound by
// instructions and not by memory.
#pragma once

#include "histogram/bins.h"
#include "histogram/cuda/block.cuh"

namespace highway_ext::histogram::cuda {

inline constexpr int kByteValues = 256;

class ByteRow {
 public:
  __device__ ByteRow(const Samples& samples, int64_t row)
      : samples_(samples), row_(row), bytes_(start_of(samples.values)) {}

  __device__ bool can_count(const BinRule& rule) const {
    return rule.levels && samples_.mask.data == nullptr && samples_.values.samples.contiguous();
  }

  __device__ bool can_match(const BinRule& rule, const View& output) const {
    return can_count(rule) && is_byte(output.type) && output.samples.contiguous() &&
           (start_of(output) - bytes_) % sizeof(uint4) == 0;
  }

  // `counters` are zeroed slots in shared memory.
  __device__ void count(const Span& span, const BinRule& rule, uint32_t* counters) const {
    const uint32_t flip = rule.low < 0 ? 0x80808080 : 0;
    uint32_t* levels = counters + kLowSlot;
    walk(
        span, [&](int64_t, uint32_t byte) { atomicAdd(levels + ((byte ^ flip) & 0xff), 1u); },
        [&](int64_t, const uint4& vector) {
          for (const uint32_t word : {vector.x, vector.y, vector.z, vector.w}) {
#pragma unroll
            for (int shift = 0; shift < 32; shift += 8) {
              atomicAdd(levels + ((word ^ flip) >> shift & 0xff), 1u);
            }
          }
        });
    __syncthreads();
    if (threadIdx.x == 0 && samples_.nodata >= rule.low && samples_.nodata <= rule.high) {
      levels[static_cast<int>(samples_.nodata - rule.low)] = 0;
    }
  }

  // `match` gives the result for a value that takes part.
  template <typename Match>
  __device__ void write(const Span& span, const BinRule& rule, const View& output,
                        Match match) const {
    __shared__ uint8_t results[kByteValues];
    for (int level = threadIdx.x; level < kByteValues; level += blockDim.x) {
      const int value = static_cast<int>(rule.low) + level;
      const double result = value == samples_.nodata ? value : match(value);
      uint8_t& place = results[value & 0xff];
      output.type == Element::kInt8 ? convert(result, reinterpret_cast<int8_t&>(place))
                                    : convert(result, place);
    }
    __syncthreads();
    const auto map = [&](uint32_t word) {
      return results[word & 0xff] | results[word >> 8 & 0xff] << 8 |
             results[word >> 16 & 0xff] << 16 | static_cast<uint32_t>(results[word >> 24]) << 24;
    };
    uint8_t* to = start_of(output);
    walk(
        span, [&](int64_t at, uint32_t byte) { to[at] = results[byte]; },
        [&](int64_t at, const uint4& vector) {
          *reinterpret_cast<uint4*>(to + at) = {map(vector.x), map(vector.y), map(vector.z),
                                                map(vector.w)};
        });
  }

 private:
  __device__ uint8_t* start_of(const View& view) const {
    return static_cast<uint8_t*>(view.data) + view.rows(samples_.first_row + row_);
  }

  // Visits the aligned middle of the span as vectors, and its two ends as bytes.
  template <typename VisitByte, typename VisitVector>
  __device__ __forceinline__ void walk(const Span& span, VisitByte visit_byte,
                                       VisitVector visit_vector) const {
    constexpr int kSize = sizeof(uint4), kInFlight = 4;
    const int64_t misalignment = -reinterpret_cast<uintptr_t>(bytes_ + span.begin) % kSize;
    const int64_t begin = min(span.begin + misalignment, span.end);
    const int64_t end = begin + (span.end - begin) / kSize * kSize;
    const int64_t head = span.begin + threadIdx.x, tail = end + threadIdx.x;
    if (head < begin) visit_byte(head, bytes_[head]);
    if (tail < span.end) visit_byte(tail, bytes_[tail]);

    const int step = kSize * blockDim.x;
    for (int64_t at = begin + kSize * threadIdx.x; at < end; at += kInFlight * step) {
      uint4 vectors[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (at + i * step < end)
          vectors[i] = *reinterpret_cast<const uint4*>(bytes_ + at + i * step);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (at + i * step < end) visit_vector(at + i * step, vectors[i]);
      }
    }
  }

  const Samples& samples_;
  int64_t row_;
  const uint8_t* bytes_;
};

}  // namespace highway_ext::histogram::cuda
