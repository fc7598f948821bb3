// Reading and writing one row of a tensor of any dtype and strides.
//
// The dtype is a run-time value, so that a kernel is compiled twice (for float and for double), not
// for each of 100 pairs of input and output. Reads come in batches, to keep the choice from
// standing between one load and the next.
#pragma once

#include "common/floats.h"
#include "histogram/args.h"
#include "histogram/arithmetic.h"

namespace highway_ext::histogram {

template <typename T>
HIGHWAY_INLINE auto value_of(T sample) {
  if constexpr (std::is_integral_v<T>) {
    return sample;
#ifdef __CUDA_ARCH__
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    // CUDA's own conversion differs from card to card, and several cards share this code's PTX.
    return __uint_as_float(uint32_t{static_cast<__nv_bfloat16_raw>(sample).x} << 16);
#endif
  } else {
    return to_acc(sample);
  }
}

// Integers are rounded to nearest, ties to even, and saturated. NaN becomes zero.
template <typename Real, typename T>
HIGHWAY_INLINE void convert(Real value, T& to) {
  if constexpr (sizeof(Real) == 4 && std::is_integral_v<T> && sizeof(T) > 2) {
    convert(static_cast<double>(value), to);
  } else if constexpr (std::is_same_v<T, int64_t>) {
    // No double is the largest value.
    to = value >= 0x1p63   ? INT64_MAX
         : value < -0x1p63 ? INT64_MIN
         : value == value  ? static_cast<T>(rint(value))
                           : T{0};
  } else if constexpr (std::is_integral_v<T>) {
    constexpr Real kValues = uint64_t{1} << 8 * sizeof(T);
    constexpr Real kLowest = std::is_signed_v<T> ? -kValues / 2 : 0;
    constexpr Real kHighest = kLowest + kValues - 1;
    value = clamp(value, kLowest, kHighest);
    to = value == value ? static_cast<T>(std::rint(value)) : T{0};
#ifdef __CUDA_ARCH__
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    // In the oldest card's PTX, CUDA's own conversion would branch. Ties go to even.
    const auto bits = bit_cast<uint32_t>(static_cast<float>(value));
    const uint32_t rounded = value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fff;
    to = __nv_bfloat16_raw{static_cast<uint16_t>(rounded)};
#endif
  } else {
    to = from_acc<T>(static_cast<AccType<T>>(value));
  }
}

// Calls `function` with `data` as a pointer to its type.
template <typename Function>
HIGHWAY_INLINE void with_typed(void* data, Element type, Function function) {
  switch (type) {
    case Element::kFloat16:
      return function(static_cast<Half*>(data));
    case Element::kBFloat16:
      return function(static_cast<BFloat16*>(data));
    case Element::kFloat32:
      return function(static_cast<float*>(data));
    case Element::kFloat64:
      return function(static_cast<double*>(data));
    case Element::kUInt8:
      return function(static_cast<uint8_t*>(data));
    case Element::kInt8:
      return function(static_cast<int8_t*>(data));
    case Element::kUInt16:
      return function(static_cast<uint16_t*>(data));
    case Element::kInt16:
      return function(static_cast<int16_t*>(data));
    case Element::kInt32:
      return function(static_cast<int32_t*>(data));
    case Element::kInt64:
      return function(static_cast<int64_t*>(data));
  }
}

inline constexpr int kBatchSize = 8;

// The samples at positions first, first + step, and so on.
template <typename Real, int kSize = kBatchSize>
struct Batch {
  Real values[kSize];
  uint32_t first;
  uint32_t step;
  int size;
  uint32_t taking_part;  // a bit for each

  HIGHWAY_INLINE uint32_t position(int i) const { return first + i * step; }
  HIGHWAY_INLINE bool takes_part(int i) const { return (taking_part >> i & 1) != 0; }
};

// The least and the greatest of some samples.
template <typename Real>
struct Extremes {
  Real low = kInfinity;
  Real high = -kInfinity;

  // NaN is passed over.
  HIGHWAY_INLINE void include(const Extremes& other) {
#ifdef __CUDA_ARCH__
    low = fmin(low, other.low), high = fmax(high, other.high);
#else
    low = other.low < low ? other.low : low;
    high = other.high > high ? other.high : high;
#endif
  }

  HIGHWAY_INLINE void include_finite(const Batch<Real>& batch) {
    HIGHWAY_UNROLL
    for (int i = 0; i < kBatchSize; ++i) {
      const Real value = batch.values[i];
      if (batch.takes_part(i) && value - value == 0) include({value, value});
    }
  }
};

// A row is *plain* if it is contiguous, and of type Real or, for float, of a 16-bit floating type.
// Returns its start, or null if it is not.
template <typename Real>
HIGHWAY_INLINE char* plain_row(const View& view, int64_t offset) {
  const bool typed =
      sizeof(Real) == 4 ? view.type <= Element::kFloat32 : view.type == Element::kFloat64;
  if (!typed || !view.samples.contiguous()) return nullptr;
  return static_cast<char*>(view.data) + offset * bytes_in(view.type);
}

// Calls `function` with a plain row as a pointer to its type.
template <typename Real, typename Function>
HIGHWAY_INLINE void with_plain(char* row, Element type, Function function) {
  if constexpr (sizeof(Real) == 4) {
    if (type == Element::kFloat16) return function(reinterpret_cast<Half*>(row));
    if (type == Element::kBFloat16) return function(reinterpret_cast<BFloat16*>(row));
  }
  function(reinterpret_cast<Real*>(row));
}

// Where a row's samples span several dimensions, it locates kUnroll of them in one loop iteration.
// One takes the fewest registers, and two the fewest instructions for their code size.
template <typename Real, int kUnroll = 2>
class RowReader {
 public:
  HIGHWAY_INLINE RowReader(const Samples& samples, int64_t row)
      : samples_(samples),
        row_(static_cast<uint32_t>(samples.first_row + row)),
        plain_(plain_row<Real>(samples.values, samples.values.rows(row_))) {}

  // Stops short of position `end`.
  template <int kSize = kBatchSize>
  HIGHWAY_INLINE Batch<Real, kSize> read(int64_t first, uint32_t step, int64_t end) const {
    Batch<Real, kSize> batch{{}, static_cast<uint32_t>(first), step, 0, 0};
    if (first >= end) return batch;
    const auto left = static_cast<uint32_t>(end - first);
    batch.size = left > (kSize - 1) * step ? kSize : static_cast<int>((left - 1) / step + 1);
    if (plain_ != nullptr) {
      with_plain<Real>(plain_, samples_.values.type, [&](const auto* row) {
        std::decay_t<decltype(*row)> loaded[kSize] = {};
        HIGHWAY_UNROLL
        for (int i = 0; i < kSize; ++i) {
          if (i < batch.size) loaded[i] = (row + batch.first)[i * step];
        }
        HIGHWAY_UNROLL
        for (int i = 0; i < kSize; ++i) batch.values[i] = value_of(loaded[i]);
      });
    } else {
      const auto read = read_any<kSize>(samples_.values, row_, batch.first, step, batch.size);
      HIGHWAY_UNROLL
      for (int i = 0; i < kSize; ++i) batch.values[i] = read.values[i];
    }

    const auto nodata = static_cast<Real>(samples_.nodata);
    HIGHWAY_UNROLL
    for (int i = 0; i < kSize; ++i) {
      const Real value = batch.values[i];
      batch.taking_part |= value == value && value != nodata ? 1U << i : 0;
    }
    batch.taking_part &= samples_.mask.data == nullptr
                             ? (1U << batch.size) - 1
                             : read_mask<kSize>(samples_.mask, row_, batch.first, step, batch.size);
    return batch;
  }

  // The address of a sample if the row is plain, and otherwise null.
  HIGHWAY_INLINE const void* plain_address(int64_t position) const {
    const int bytes = samples_.values.type < Element::kFloat32 ? 2 : sizeof(Real);
    return plain_ != nullptr ? plain_ + position * bytes : nullptr;
  }

  // The sample at one position, or NaN if it takes no part.
  HIGHWAY_INLINE Real read_one(uint32_t position) const {
    const auto batch = read<1>(position, 1, samples_.count);
    return batch.takes_part(0) ? batch.values[0] : static_cast<Real>(NAN);
  }

 private:
  template <int kSize>
  struct Values {
    Real values[kSize];
  };

  // Finds the addresses of a batch's samples, each of which takes `bytes`. Past `size`, the first
  // sample's address is repeated, so that no load needs a branch.
  template <int kSize>
  HIGHWAY_INLINE static void locate(const View& view, int bytes, uint32_t row, uint32_t first,
                                    uint32_t step, int size, const char* (&addresses)[kSize]) {
    const Indexer& along = view.samples;
    const char* start = static_cast<const char*>(view.data) + view.rows(row) * bytes;
    const auto position = [&](int i) { return first + (i < size ? i * step : 0); };
    if constexpr (kSize == 1) {
      addresses[0] = start + along(first) * bytes;
    } else if (along.dims == 1) {
      const int64_t stride = along.strides[0] * bytes;
      HIGHWAY_UNROLL
      for (int i = 0; i < kSize; ++i) addresses[i] = start + position(i) * stride;
    } else {
      // A copy of the divisions for every sample is slow to compile, so this loop is not unrolled.
      // Addresses shift in from the end, because a variable index would move the array to memory.
      HIGHWAY_NO_UNROLL
      for (int done = 0; done < kSize; done += kUnroll) {
        HIGHWAY_UNROLL
        for (int i = kUnroll; i < kSize; ++i) addresses[i - kUnroll] = addresses[i];
        HIGHWAY_UNROLL
        for (int i = 0; i < kUnroll; ++i) {
          addresses[kSize - kUnroll + i] = start + along(position(done + i)) * bytes;
        }
      }
    }
  }

  // These two are out of line so that the plain case does not pay for their registers.
  template <int kSize>
  static HIGHWAY_OUT_OF_LINE Values<kSize> read_any(const View& view, uint32_t row, uint32_t first,
                                                    uint32_t step, int size) {
    Values<kSize> batch{};
    const char* addresses[kSize] = {};
    locate(view, bytes_in(view.type), row, first, step, size, addresses);
    with_typed(view.data, view.type, [&](const auto* data) {
      using T = std::decay_t<decltype(*data)>;
      constexpr bool kWide = sizeof(T) == 8 || std::is_same_v<T, int32_t>;
      if constexpr (!kWide || sizeof(Real) == 8) {
        HIGHWAY_UNROLL
        for (int i = 0; i < kSize; ++i) {
          batch.values[i] = value_of(*reinterpret_cast<const T*>(addresses[i]));
        }
      }
    });
    return batch;
  }

  template <int kSize>
  static HIGHWAY_OUT_OF_LINE uint32_t read_mask(const View& mask, uint32_t row, uint32_t first,
                                                uint32_t step, int size) {
    const char* addresses[kSize] = {};
    locate(mask, /*bytes=*/1, row, first, step, size, addresses);
    uint32_t bits = 0;
    HIGHWAY_UNROLL
    for (int i = 0; i < kSize; ++i) {
      bits |= *addresses[i] != 0 ? 1U << i : 0;
    }
    return bits & ((1U << size) - 1);
  }

  const Samples& samples_;
  uint32_t row_;
  char* plain_;
};

// The result for a sample that takes part: blended with the original, and never nodata.
template <typename Real>
HIGHWAY_INLINE Real finished(const MatchArgs& args, Real strength, Real original, Real matched) {
  if (!args.adjusts) return matched;
  const Real value = between(original, matched, strength);
  const Hole& hole = args.hole;
  if constexpr (sizeof(Real) == 4) {
    if (!(value >= hole.narrow_low && value <= hole.narrow_high)) return value;
  } else {
    if (!(value >= hole.results.low && value <= hole.results.high)) return value;
  }
  return static_cast<Real>(value < hole.nodata ? hole.below : hole.above);
}

// A result may be a float only if that holds every value of the output's dtype.
class RowWriter {
 public:
  HIGHWAY_INLINE RowWriter(const MatchArgs& args, int64_t row)
      : args_(args),
        start_(args.output.rows(args.input.first_row + row)),
        plain_(plain_row<float>(args.output, start_)) {}

  template <typename Real>
  HIGHWAY_INLINE void write(uint32_t position, Real value) const {
    if (plain_ == nullptr) return write_any(args_, start_, position, value);
    with_plain<float>(plain_, args_.output.type, [&](auto* row) { convert(value, row[position]); });
  }

  // Writes values[i] at first + i * step, for each bit i of `present`.
  template <typename Real>
  HIGHWAY_INLINE void write(uint32_t first, uint32_t step, uint32_t present,
                            const Real (&values)[kBatchSize]) const {
    const auto each = [&](auto store) {
      HIGHWAY_UNROLL
      for (int i = 0; i < kBatchSize; ++i) {
        if ((present >> i & 1) != 0) store(i * step, values[i]);
      }
    };
    if (plain_ == nullptr) {
      return each([&](uint32_t on, Real value) { write_any(args_, start_, first + on, value); });
    }
    with_plain<float>(plain_, args_.output.type, [&](auto* row) {
      each([&](uint32_t on, Real value) { convert(value, (row + first)[on]); });
    });
  }

 private:
  template <typename Real>
  static HIGHWAY_OUT_OF_LINE void write_any(const MatchArgs& args, int64_t start, uint32_t position,
                                            Real value) {
    const View& view = args.output;
    const int64_t offset = start + view.samples(position);
    if (value != value && is_integer(view.type)) value = static_cast<Real>(args.hole.nodata);
    with_typed(view.data, view.type, [&](auto* typed) { convert(value, typed[offset]); });
  }

  const MatchArgs& args_;
  int64_t start_;
  char* plain_;
};

}  // namespace highway_ext::histogram
