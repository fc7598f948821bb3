// How the grid kernels hand data from block to block through L2, with no counter and no fence.
//
// Data travels in 8-byte words, which are stored and loaded whole. The lowest bit of each is a
// *stamp* that identifies the step, and a reader loads the words until all have the right one. No
// value of the data can pass for a stamp, since that bit never holds data:
//
//   partials          give up the last bit of every other float32.
//   float32 operands  do the same, and TF32 does not use that bit.
//   16-bit operands   lose nothing. The bits that a slice's stamps *displace* follow in two words
//                     of 4 bytes, one for each half of the warp, with stamps of their own.
#pragma once

#include "rnn/cuda/exchange.cuh"
#include "rnn/cuda/grid_ptx.cuh"

namespace highway_ext::rnn::cuda {

__device__ inline bool is_odd(uint32_t word) { return word % 2 == 1; }

// Returns `word` with the last bit of `source`.
__device__ inline uint32_t with_last_bit(uint32_t word, uint32_t source) {
  return ptx::lop3<(ptx::kLop3A & ~ptx::kLop3C) | (ptx::kLop3B & ptx::kLop3C)>(word, source, 1);
}

class Stamp {
 public:
  // The buffers start as zeros and each serves every other step, so the bit goes 1, 1, 0, 0.
  __device__ explicit Stamp(int steps_done) : bit_(~steps_done >> 1 & 1) {}

  __device__ uint32_t on(uint32_t word) const { return with_last_bit(word, bit_); }
  __device__ uint2 on(uint2 word) const { return {on(word.x), word.y}; }

  // Returns a zero that has arrived, or one that has not.
  __device__ uint32_t placeholder(bool is_awaited) const { return bit_ ^ is_awaited; }

  // Returns an odd number if the word is an earlier step's, or if `so_far` is odd.
  __device__ uint32_t staleness(uint32_t word, uint32_t so_far = 0) const {
    return ptx::lop3<ptx::kLop3A | (ptx::kLop3B ^ ptx::kLop3C)>(so_far, word, bit_);
  }

 private:
  uint32_t bit_;
};

// Counts a warp's attempts to load some words. The senders are resident, so a wait of many seconds
// means that the exchange has been overwritten, and an error is better than a hang.
class Attempts {
 public:
  __device__ void count() {
    if (--left_ == 0) __trap();
  }

 private:
  int left_ = 1 << 25;
};

inline constexpr int kHalfWarp = kWarpSize / 2;

// One step's buffer of an operand: its slices, and then their displaced bits.
struct OperandBuffer {
  std::byte* contents;
  int slices;
  Stamp stamp;

  __device__ std::byte* displaced(int slice) const {
    return contents + slices * kOperandSliceBytes + slice * kDisplacedBytes +
           lane_index() / kHalfWarp * sizeof(uint32_t);
  }

  // The whole warp sends the operand's `index`-th set of 16 columns, in those halves that `sends`.
  template <typename T>
  __device__ void send(const CellCoords<T, 4>& coords, int index, const Packed<T, 4>& values,
                       bool sends = true) const {
    std::byte* place = contents + coords.operand_offset(index);
    if constexpr (sizeof(T) == 2) {
      if (sends) ptx::st_relaxed(place, stamp.on(uint2{values.words[0], values.words[1]}));
      const uint32_t bits = __ballot_sync(~0u, is_odd(values.words[0]));
      if (sends && lane_index() % kHalfWarp == 0) {
        ptx::st_relaxed(displaced(index), stamp.on(bits >> lane_index() << 1));
      }
    } else if (sends) {
      const Packed<T, 4> rounded = coords.rounded(values);
      const uint4 bits = reinterpret_cast<const uint4&>(rounded);
      ptx::st_relaxed(place, uint4{stamp.on(bits.x), bits.y, stamp.on(bits.z), bits.w});
    }
  }

  // The same for a warp that has half of the rows. It sends them as that half of a warp would.
  template <typename T>
  __device__ void send(const CellCoords<T, 2>& coords, int index,
                       const Packed<T, 2>& values) const {
    constexpr int kWords = 2 / Packed<T, 2>::kPerWord;
    Packed<T, 4> quad;
#pragma unroll
    for (int i = 0; i < 2 * kWords; ++i) {
      quad.words[i] = __shfl_sync(~0u, values.words[i % kWords], 2 * lane_index() + i / kWords);
    }
    send(CellCoords<T, 4>(coords.plan, lane_index()), index, quad,
         lane_index() / kHalfWarp == coords.row / (kTileRows / 2));
  }
};

// Waits for `count` slices of an operand from `first`, and returns them as the mma's B matrices.
// Only the first kMost are loaded, and those past `count` are zeros.
template <typename T, int kMost>
__device__ __forceinline__ Vector<uint2, kMost> await_slices(const OperandBuffer& buffer, int first,
                                                             int count) {
  static_assert(kMost <= kHalfWarp, "a lane loads one slice's displaced bits, for its half warp");
  const Stamp stamp = buffer.stamp;
  const int place = lane_index() % kHalfWarp;
  const std::byte* own = buffer.contents + (first * kOperandSliceBytes + lane_index() * 8);
  const bool has_displaced = sizeof(T) == 2 && place < min(count, kMost);
  uint32_t displaced = stamp.placeholder(false);
  uint64_t words[kMost];
#pragma unroll
  for (int i = 0; i < kMost; ++i) {
    words[i] = stamp.placeholder(false);
    ptx::ld_relaxed_if(i < count, words[i], own + i * kOperandSliceBytes);
  }
  if constexpr (sizeof(T) == 2) {
    ptx::ld_relaxed_if(has_displaced, displaced, buffer.displaced(first + place));
  }

  for (Attempts attempts;; attempts.count()) {
    uint32_t staleness = 0;
#pragma unroll
    for (const uint64_t word : words) staleness = stamp.staleness(word, staleness);
    if (!__any_sync(~0u, is_odd(stamp.staleness(displaced, staleness)))) break;
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
      ptx::ld_relaxed_if(is_odd(stamp.staleness(words[i])), words[i], own + i * kOperandSliceBytes);
    }
    if constexpr (sizeof(T) == 2) {
      ptx::ld_relaxed_if(is_odd(stamp.staleness(displaced)), displaced,
                         buffer.displaced(first + place));
    }
  }

  Vector<uint2, kMost> slices;
#pragma unroll
  for (int i = 0; i < kMost; ++i) {
    const uint32_t bits = sizeof(T) == 2 ? __shfl_sync(~0u, displaced, i, kHalfWarp) : 0;
    slices[i] = {with_last_bit(words[i], bits >> (place + 1)), uint32_t(words[i] >> 32)};
  }
  return slices;
}

// Waits for a thread's four floats in each of `count` adjacent partials, of which there are at most
// kMost, and returns their sums in a fixed order.
template <int kMost>
__device__ Vector<float, 4> await_partials(const std::byte* first, int count, Stamp stamp) {
  uint64_t words[kMost][2];
#pragma unroll
  for (int i = 0; i < kMost; ++i) words[i][0] = words[i][1] = stamp.placeholder(i < count);

  for (Attempts attempts;; attempts.count()) {
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
      const bool is_stale = is_odd(stamp.staleness(words[i][0], stamp.staleness(words[i][1])));
      ptx::ld_relaxed_if(is_stale, words[i], first + i * kPartialBytes);
    }
    uint32_t staleness[2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kMost; ++i) {
      staleness[i % 2] = stamp.staleness(words[i / 2][i % 2], staleness[i % 2]);
    }
    if (!__any_sync(~0u, is_odd(staleness[0] | staleness[1]))) break;
  }

  Vector<float, 4> sums{};
#pragma unroll
  for (int i = 0; i < 2 * kMost; ++i) {
    const uint64_t word = words[i / 2][i % 2];
    sums[i % 2 * 2] += __uint_as_float(with_last_bit(word, 0));
    sums[i % 2 * 2 + 1] += __uint_as_float(word >> 32);
  }
  return sums;
}

}  // namespace highway_ext::rnn::cuda
