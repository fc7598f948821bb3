// What the forward and backward cell threads share: activations, and access to a thread's units.
//
// A cell warp has a scheduler to itself but no other warp to hide behind, so its instruction count
// sets the pace. Hence the care over addresses.
#pragma once

#include "common/cuda/numeric.cuh"
#include "common/cuda/tma.cuh"
#include "rnn/args.h"
#include "rnn/cuda/geometry.h"

namespace highway_ext::rnn::cuda {

// Activations that are as accurate as T can show.
template <typename T>
struct Math {
  __device__ static Wide<T> tanh(Wide<T> x) {
    if constexpr (sizeof(T) == 2) {
      return ptx::approximate_tanh(x);
    } else {
      return ::tanh(x);
    }
  }

  __device__ static Wide<T> sigmoid(Wide<T> x) {
    if constexpr (sizeof(T) == 2) {
      return 0.5f * ptx::approximate_tanh(0.5f * x) + 0.5f;
    } else if constexpr (sizeof(T) == 4) {
      return __fdividef(1.0f, 1.0f + __expf(-x));
    } else {
      return 1 / (1 + exp(-x));
    }
  }
};

// The length of a row that is not in the batch, or of any row for a group past the last.
inline constexpr int kAbsent = -1;
static_assert(kAlignment % kGroupUnits == 0,
              "a group lies wholly inside the padded size, or not at all");

// A step lasts less than a trip to DRAM, so its inputs are called into L2 this many steps early.
inline constexpr int kPrefetchSteps = 3;

// A thread's kUnits adjacent units in one of our own [tokens, blocks, padded] buffers.
template <typename T, int kUnits>
class PaddedBuffer {
 public:
  __device__ PaddedBuffer(const void* data, const Layer& layer, int blocks, int unit)
      : base_(ptx::offset(static_cast<const std::byte*>(data), unit, sizeof(T))),
        block_bytes_(layer.padded * sizeof(T)),
        token_bytes_(blocks * block_bytes_) {}

  template <typename Result = Packed<T, kUnits>>
  __device__ Result& at(int token, int block = 0) const {
    std::byte* first = ptx::offset(base_, token, token_bytes_);
    return *reinterpret_cast<Result*>(block == 0 ? first : ptx::offset(first, block_bytes_, block));
  }

 private:
  const std::byte* base_;
  uint32_t block_bytes_;
  uint32_t token_bytes_;
};

// The same units in one of the caller's [rows, hidden] tensors. That has any size and alignment, so
// it may have to be accessed one guarded element at a time.
template <typename T, int kUnits>
class CallersTensor {
 public:
  // With two units, the test costs as much as it saves.
  static constexpr bool kTriesWhole = kUnits > 2;
  using Whole = Packed<T, kUnits>;
  // One element in each, or all of them in the first few.
  using Words = Vector<Word<T>, kUnits>;
  using Values = Vector<Wide<T>, kUnits>;

  __device__ CallersTensor(const StridedMatrix& matrix, const Layer& layer, int unit)
      : row_bytes_(matrix.token_stride * sizeof(T)),
        unit_bytes_(matrix.unit_stride * sizeof(T)),
        base_(ptx::offset(static_cast<const std::byte*>(matrix.data), unit, unit_bytes_)),
        present_(matrix.data != nullptr),
        units_(layer.hidden - unit),
        is_whole_(kTriesWhole && present_ && units_ >= kUnits && unit_bytes_ == sizeof(T) &&
                  (reinterpret_cast<uintptr_t>(base_) | row_bytes_) % sizeof(Whole) == 0) {}

  __device__ CallersTensor(const void* data, const Layer& layer, int unit)
      : CallersTensor({data, layer.hidden, 1}, layer, unit) {}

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
      if (present_ && i < units_) words[i] = ptx::load_element<T>(place(row, i));
    }
  }

  // Unpacking is apart from `load`, which would otherwise wait for its data.
  __device__ Wide<T> element(const Words& words, int i) const {
    if constexpr (Whole::kPerWord == 2 && kTriesWhole) {
      return widen<T>(__byte_perm(words[i], words[i / 2], is_whole_ ? 0x54 + i % 2 * 0x22 : 0x10));
    } else {
      return widen<T>(words[i]);
    }
  }

  // Gives `otherwise` if the tensor is null, and zero for a unit that does not exist.
  __device__ Values read(int row, Wide<T> otherwise = 0) const {
    Words words = {};
    load(row, words);
    Values values;
#pragma unroll
    for (int i = 0; i < kUnits; ++i) values[i] = present_ ? element(words, i) : otherwise;
    return values;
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
    return ptx::offset(base_, row, row_bytes_) + i * unit_bytes_;
  }

  uint32_t row_bytes_;
  uint32_t unit_bytes_;
  const std::byte* base_;
  bool present_;
  int units_;
  bool is_whole_;
};

// Calls up to eight streams of per-token data into L2. The threads of a group read the same
// sectors, so they divide the streams between them.
template <int kUnits>
class Prefetcher {
 public:
  // The group's first unit in a [tokens, ...] tensor of T, which may be null.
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
      if (strides_[i] != 0) ptx::prefetch_to_l2(ptx::offset(bases_[i], token, strides_[i]));
    }
  }

 private:
  static constexpr int kSharers = kGroupUnits / kUnits;
  static constexpr int kStreams = 8 / kSharers;

  const std::byte* bases_[kStreams] = {};
  uint32_t strides_[kStreams] = {};
};

// Calls the first `elements` of a token into L2, but for any ragged ends. Hopper.
template <typename T>
__device__ void prefetch_token(const void* data, int token, int64_t stride, int elements) {
  const auto first = reinterpret_cast<uintptr_t>(static_cast<const T*>(data) + token * stride);
  const uintptr_t begin = round_up(first, 16), end = (first + elements * sizeof(T)) / 16 * 16;
  if (begin < end) ptx::prefetch_bulk(reinterpret_cast<const void*>(begin), end - begin);
}

__device__ inline Track track_for(const Layer& layer, int row, int unit) {
  return row < layer.batch && unit < layer.padded ? layer.track_of(row) : Track{kAbsent, 0};
}

// Calls `function` with a value of the layer's element type, and its highway flag as a type.
template <typename Function>
void dispatch_cell(const Layer& layer, Function function) {
  dispatch_dtype(layer.dtype, [&](auto element) {
    layer.highway ? function(element, std::true_type{}) : function(element, std::false_type{});
  });
}

// The same, for kernels that need tensor cores. No plan gives them a float64 layer.
template <typename Function>
void dispatch_tensor_core_cell(const Layer& layer, Function function) {
  dispatch_cell(layer, [&](auto element, auto highway) {
    if constexpr (sizeof(element) <= 4) function(element, highway);
  });
}

}  // namespace highway_ext::rnn::cuda
