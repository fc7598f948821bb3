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
  } else {
    return to_acc(sample);
  }
}

// Integers are rounded to nearest, ties to even, and saturated. NaN becomes zero.
template <typename T>
HIGHWAY_INLINE void convert(double value, T& to) {
  if constexpr (std::is_same_v<T, int64_t>) {
    // No double is the largest value.
    to = value >= 0x1p63   ? INT64_MAX
         : value < -0x1p63 ? INT64_MIN
         : value == value  ? static_cast<T>(rint(value))
                           : T{0};
  } else if constexpr (std::is_integral_v<T>) {
    constexpr double kValues = uint64_t{1} << 8 * sizeof(T);
    constexpr double kLowest = std::is_signed_v<T> ? -kValues / 2 : 0;
    constexpr double kHighest = kLowest + kValues - 1;
    value = clamp(value, kLowest, kHighest);
    to = value == value ? static_cast<T>(rint(value)) : T{0};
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

// The row's start if it is contiguous and of type T, and otherwise null.
template <typename T>
HIGHWAY_INLINE T* plain_row(const View& view, int64_t offset) {
  const bool typed = view.type == (sizeof(T) == 4 ? Element::kFloat32 : Element::kFloat64);
  return typed && view.samples.contiguous() ? static_cast<T*>(view.data) + offset : nullptr;
}

template <typename Real>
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
      HIGHWAY_UNROLL
      for (int i = 0; i < kSize; ++i) {
        if (i < batch.size) batch.values[i] = plain_[batch.position(i)];
      }
    } else {
      batch = read_any<kSize>(samples_.values, row_, batch.first, step, batch.size);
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

  // The row's samples if they are contiguous and of type Real, and otherwise null.
  HIGHWAY_INLINE const Real* plain() const { return plain_; }

  // The sample at one position, or NaN if it takes no part.
  HIGHWAY_INLINE Real read_one(uint32_t position) const {
    const auto batch = read<1>(position, 1, samples_.count);
    return batch.takes_part(0) ? batch.values[0] : static_cast<Real>(NAN);
  }

 private:
  // Past `size`, the first sample's offset stands in, so that no load needs a branch.
  template <int kSize>
  HIGHWAY_INLINE static void locate(const View& view, uint32_t row, uint32_t first, uint32_t step,
                                    int size, int64_t (&offsets)[kSize]) {
    const int64_t start = view.rows(row);
    HIGHWAY_UNROLL
    for (int i = 0; i < kSize; ++i) {
      offsets[i] = start + view.samples(first + (i < size ? i * step : 0));
    }
  }

  // These two are out of line so that the plain case does not pay for their registers.
  template <int kSize>
  static HIGHWAY_OUT_OF_LINE Batch<Real, kSize> read_any(const View& view, uint32_t row,
                                                         uint32_t first, uint32_t step, int size) {
    Batch<Real, kSize> batch{{}, first, step, size, 0};
    int64_t offsets[kSize];
    locate(view, row, first, step, size, offsets);
    with_typed(view.data, view.type, [&](const auto* data) {
      using T = std::decay_t<decltype(*data)>;
      constexpr bool kWide = sizeof(T) == 8 || std::is_same_v<T, int32_t>;
      if constexpr (kWide == (sizeof(Real) == 8)) {
        HIGHWAY_UNROLL
        for (int i = 0; i < kSize; ++i) batch.values[i] = value_of(data[offsets[i]]);
      }
    });
    return batch;
  }

  template <int kSize>
  static HIGHWAY_OUT_OF_LINE uint32_t read_mask(const View& mask, uint32_t row, uint32_t first,
                                                uint32_t step, int size) {
    int64_t offsets[kSize];
    locate(mask, row, first, step, size, offsets);
    uint32_t bits = 0;
    HIGHWAY_UNROLL
    for (int i = 0; i < kSize; ++i) {
      bits |= static_cast<const uint8_t*>(mask.data)[offsets[i]] != 0 ? 1U << i : 0;
    }
    return bits & ((1U << size) - 1);
  }

  const Samples& samples_;
  uint32_t row_;
  const Real* plain_;
};

// The result for a sample that takes part: blended with the original, and never nodata.
HIGHWAY_INLINE double finished(const MatchArgs& args, double original, double matched) {
  if (!args.adjusts) return matched;
  const double value = between(original, matched, args.strength);
  const Hole& hole = args.hole;
  if (!(value >= hole.results.low && value <= hole.results.high)) return value;
  return value < hole.nodata ? hole.below : hole.above;
}

class RowWriter {
 public:
  HIGHWAY_INLINE RowWriter(const MatchArgs& args, int64_t row)
      : args_(args),
        start_(args.output.rows(args.input.first_row + row)),
        plain_(plain_row<float>(args.output, start_)) {}

  HIGHWAY_INLINE void write(uint32_t position, double value) const {
    if (plain_ != nullptr) return convert(value, plain_[position]);
    write_any(args_, start_, position, value);
  }

 private:
  static HIGHWAY_OUT_OF_LINE void write_any(const MatchArgs& args, int64_t start, uint32_t position,
                                            double value) {
    const View& view = args.output;
    const int64_t offset = start + view.samples(position);
    if (value != value && is_integer(view.type)) value = args.hole.nodata;
    with_typed(view.data, view.type, [&](auto* typed) { convert(value, typed[offset]); });
  }

  const MatchArgs& args_;
  int64_t start_;
  float* plain_;
};

}  // namespace highway_ext::histogram
