// The parts that the forward and backward cells share: activations, and access to a thread's units.
//
// A cell warp has no other warp on its scheduler to hide its latency, so its instruction count sets
// the speed. That is why the address arithmetic here is written with such care.
#pragma once

#include "common/cuda/numeric.cuh"
#include "common/cuda/tma.cuh"
#include "rnn/args.h"
#include "rnn/cuda/geometry.h"

namespace highway_ext::rnn::cuda {

// Activations, each as fast as it can be while still accurate to T's precision.
template <typename T>
struct Math {
  __device__ static AccType<T> tanh(AccType<T> x) {
    if constexpr (sizeof(T) == 2) {
      return ptx::tanh_approx(x);
    } else {
      return ::tanh(x);
    }
  }

  __device__ static AccType<T> sigmoid(AccType<T> x) {
    if constexpr (sizeof(T) == 2) {
      return 0.5f * ptx::tanh_approx(0.5f * x) + 0.5f;
    } else if constexpr (sizeof(T) == 4) {
      return __fdividef(1.0f, 1.0f + __expf(-x));
    } else {
      return 1 / (1 + exp(-x));
    }
  }
};

// This stands in for the length when a row is past the batch, or a group is past the hidden size.
inline constexpr int kAbsent = -1;
static_assert(kAlignment % kGroupUnits == 0,
              "a group lies wholly inside the padded size, or not at all");

// A step takes less time than a load from DRAM, so its inputs are prefetched this many steps early.
inline constexpr int kPrefetchSteps = 3;

// A thread's kUnits adjacent units in one of our own [tokens, blocks, padded] buffers.
template <typename T, int kUnits>
class PaddedBuffer {
 public:
  __device__ PaddedBuffer(const void* data, const Layer& layer, int gates, int unit)
      : base_(ptx::mad_wide(static_cast<const std::byte*>(data), unit, sizeof(T))),
        gate_bytes_(layer.padded * sizeof(T)),
        token_bytes_(gates * gate_bytes_) {}

  template <typename Result = Packed<T, kUnits>>
  __device__ Result& at(int token, int gate = 0) const {
    std::byte* first = ptx::mad_wide(base_, token, token_bytes_);
    return *reinterpret_cast<Result*>(gate == 0 ? first : ptx::mad_wide(first, gate_bytes_, gate));
  }

 private:
  const std::byte* base_;
  uint32_t gate_bytes_;
  uint32_t token_bytes_;
};

// A thread's units in one of the user's [rows, hidden] tensors. Such a tensor may have any size and
// alignment, so it may have to be accessed one element at a time, with a bounds check for each.
template <typename T, int kUnits>
class UserTensor {
 public:
  // With only two units, testing for a vector access costs as much as it saves.
  static constexpr bool kTriesWhole = kUnits > 2;
  using Whole = Packed<T, kUnits>;
  // Holds one element in each word or, after a vector load, all the elements in the first few.
  using Words = Vector<Word<T>, kUnits>;
  using Values = Vector<AccType<T>, kUnits>;

  __device__ UserTensor(const StridedMatrix& matrix, const Layer& layer, int unit)
      : row_bytes_(matrix.token_stride * sizeof(T)),
        unit_bytes_(matrix.unit_stride * sizeof(T)),
        base_(ptx::mad_wide(static_cast<const std::byte*>(matrix.data), unit, unit_bytes_)),
        present_(matrix.data != nullptr),
        units_(layer.hidden - unit),
        is_whole_(kTriesWhole && present_ && units_ >= kUnits && unit_bytes_ == sizeof(T) &&
                  (reinterpret_cast<uintptr_t>(base_) | row_bytes_) % sizeof(Whole) == 0) {}

  __device__ UserTensor(const void* data, const Layer& layer, int unit)
      : UserTensor({data, layer.hidden, 1}, layer, unit) {}

  // Leaves a word alone if its unit does not exist, or the tensor is null.
  __device__ void load(int row, Words& words) const {
    if (is_whole_) {
      const Whole whole = *reinterpret_cast<const Whole*>(place(row, 0));
#pragma unroll
      for (int i = 0; i < kUnits / Whole::kPerWord; ++i) words[i] = whole.words[i];
      return;
    }
#pragma unroll
    for (int i = 0; i < kUnits; ++i) {
      if (present_ && i < units_) words[i] = ptx::ld_global<T>(place(row, i));
    }
  }

  // Unpacking is separate from `load`, which would otherwise have to wait for its data.
  __device__ AccType<T> element(const Words& words, int i) const {
    if constexpr (Whole::kPerWord == 2 && kTriesWhole) {
      return widen<T>(__byte_perm(words[i], words[i / 2], is_whole_ ? 0x54 + i % 2 * 0x22 : 0x10));
    } else {
      return widen<T>(words[i]);
    }
  }

  // Gives `otherwise` if the tensor is null, and zero for a unit that does not exist.
  __device__ Values read(int row, AccType<T> otherwise = 0) const {
    Values values;
#pragma unroll
    for (int i = 0; i < kUnits; ++i) values[i] = otherwise;
    if (!present_) return values;
    Words words = {};
    load(row, words);
#pragma unroll
    for (int i = 0; i < kUnits; ++i) values[i] = element(words, i);
    return values;
  }

  // Adds row `row_of(i)` to each of kCount totals. Separate reads would each wait for the last.
  template <int kCount, typename RowOf>
  __device__ void add_rows(Values* totals, RowOf row_of) const {
    if (!present_) return;
    if (is_whole_) {
#pragma unroll
      for (int at = 0; at < kCount; ++at) {
        const Whole whole = *reinterpret_cast<const Whole*>(place(row_of(at), 0));
#pragma unroll
        for (int i = 0; i < kUnits; ++i) totals[at][i] += whole[i];
      }
      return;
    }
    Words words[kCount] = {};
#pragma unroll
    for (int at = 0; at < kCount * kUnits; ++at) {
      if (at / kCount < units_)
        words[at % kCount][at / kCount] =
            ptx::ld_global<T>(place(row_of(at % kCount), at / kCount));
    }
#pragma unroll
    for (int at = 0; at < kCount * kUnits; ++at) {
      totals[at / kUnits][at % kUnits] += widen<T>(words[at / kUnits][at % kUnits]);
    }
  }

  __device__ void write(int row, const Whole& values) const {
    if (is_whole_) {
      *reinterpret_cast<Whole*>(place(row, 0)) = values;
      return;
    }
#pragma unroll
    for (int i = 0; i < kUnits; ++i) {
      if (i < units_) values.store_element(i, place(row, i));
    }
  }

 private:
  __device__ std::byte* place(int row, int i) const {
    return ptx::mad_wide(base_, row, row_bytes_) + i * unit_bytes_;
  }

  uint32_t row_bytes_;
  uint32_t unit_bytes_;
  const std::byte* base_;
  bool present_;
  int units_;
  bool is_whole_;
};

// Prefetches up to eight streams of per-token data into L2. The threads of a group read the same
// sectors, so they divide the streams between them.
template <int kUnits>
class Prefetcher {
 public:
  // Points a stream at the group's first unit in a [tokens, ...] tensor of T, which may be null.
  template <typename T>
  __device__ void assign(int stream, int unit, const void* data, int64_t token_stride,
                         int64_t first_column = 0, int64_t unit_stride = 1) {
    if (data == nullptr || stream % kSharers != unit / kUnits % kSharers) return;
    bases_[stream / kSharers] =
        reinterpret_cast<const std::byte*>(static_cast<const T*>(data) + first_column +
                                           unit / kGroupUnits * kGroupUnits * unit_stride);
    strides_[stream / kSharers] = token_stride * sizeof(T);
  }

  __device__ void prefetch(int token) const {
#pragma unroll
    for (int i = 0; i < kStreams; ++i) {
      if (strides_[i] != 0) ptx::prefetch_l2(ptx::mad_wide(bases_[i], token, strides_[i]));
    }
  }

 private:
  static constexpr int kSharers = kGroupUnits / kUnits;
  static constexpr int kStreams = ceil_div(8, kSharers);

  const std::byte* bases_[kStreams] = {};
  uint32_t strides_[kStreams] = {};
};

// Prefetches a token's first `elements` into L2, except for unaligned ends. It needs Hopper.
template <typename T>
__device__ void prefetch_token(const void* data, int token, int64_t stride, int elements) {
  const auto first = reinterpret_cast<uintptr_t>(static_cast<const T*>(data) + token * stride);
  const uintptr_t begin = round_up(first, 16), end = (first + elements * sizeof(T)) / 16 * 16;
  if (begin < end)
    ptx::cp_async_bulk_prefetch_l2(reinterpret_cast<const void*>(begin), end - begin);
}

// Sets `value` to zero where a cut is. It must not be a product, which would let NaN through.
template <typename Value>
__device__ void clear_at(uint32_t cut, Value& value) {
  value = cut != 0 ? Value{} : value;
}

__device__ inline Sequence sequence_for(const Layer& layer, int row, int unit) {
  return row < layer.batch && unit < layer.padded ? layer.sequence_of(row) : Sequence{kAbsent, 0};
}

// Calls `function` with a value of the layer's element type, and a value of its cell's traits.
template <typename Function>
void dispatch_cell(const Layer& layer, Function function) {
  dispatch_dtype(layer.dtype, [&](auto element) {
    with_traits(layer.cell, [&](auto cell) { function(element, cell); });
  });
}

// The same, for the persistent kernels. No plan gives them a float64 layer.
template <typename Function>
void dispatch_persistent_cell(const Layer& layer, Function function) {
  dispatch_cell(layer, [&](auto element, auto cell) {
    if constexpr (sizeof(element) <= 4) function(element, cell);
  });
}

}  // namespace highway_ext::rnn::cuda
