// Conversions between 8-bit values and floats. They give the results of arithmetic.h, but use
// additions and byte shuffles, because a GPU's conversion instructions are eight times slower.
#pragma once

#include "int8/layers/runs.h"

namespace highway_ext::int8::layers {

// NaN becomes `low`.
HIGHWAY_INLINE float clamp_or_low(float value, float low, float high) {
#ifdef __CUDA_ARCH__
  return fminf(fmaxf(value, low), high);
#else
  const float raised = value > low ? value : low;
  return raised < high ? raised : high;
#endif
}

// Returns a word whose lowest byte is rint(value) + zero_point. Past 2^23, floats are integers.
HIGHWAY_INLINE uint32_t rounded_byte(float value, int zero_point) {
  return bit_cast<uint32_t>(value + 0x1.8p23f) + zero_point;
}

// Returns the XOR mask that turns each int8 of a word into a uint8 that is 128 more.
HIGHWAY_INLINE uint32_t sign_bits(Element type) { return type == Element::kInt8 ? 0x80808080 : 0; }

// Reads 8-bit values as floats, less their zero point.
class Decoder {
 public:
  Decoder() = default;
  Decoder(Element type, int zero_point)
      : signs_(sign_bits(type)), origin_(0x1p23f + static_cast<float>(zero_point - lowest(type))) {}

  template <int kBytes>
  HIGHWAY_INLINE float operator()(const Run<kBytes>& run, int index) const {
    constexpr uint32_t kTwoToThe23 = 0x4b000000;
    const uint32_t word = run.words[index / 4] ^ signs_;
#ifdef __CUDA_ARCH__
    return bit_cast<float>(__byte_perm(word, kTwoToThe23, 0x7650 + index % 4)) - origin_;
#else
    return bit_cast<float>(kTwoToThe23 | (word >> (index % 4 * 8) & 0xff)) - origin_;
#endif
  }

 private:
  uint32_t signs_ = 0;
  float origin_ = 0;
};

// Applies the activation to values that are in the output's units, and stores them in its type.
class Writer {
 public:
  Writer(const TypedImages& output, const Constants& constants)
      : data_(output.data), type_(output.type), constants_(constants) {}

  template <int kSize>
  HIGHWAY_INLINE void operator()(const float (&values)[kSize], uint32_t index) const {
    write_all(
        reinterpret_cast<const float(&)[1][kSize]>(values), [](int) { return true; },
        [&](int) { return index; });
  }

  // Stores run i at `index_of(i)`, if it `exists`.
  template <int kRuns, int kSize, typename Exists, typename IndexOf>
  HIGHWAY_INLINE void write_all(const float (&values)[kRuns][kSize], const Exists& exists,
                                const IndexOf& index_of) const {
    if (is_byte(type_)) return write_as<Element::kUInt8>(values, exists, index_of);
    if (type_ == Element::kFloat16) return write_as<Element::kFloat16>(values, exists, index_of);
    if (type_ == Element::kBFloat16) return write_as<Element::kBFloat16>(values, exists, index_of);
    write_as<Element::kFloat32>(values, exists, index_of);
  }

 private:
  template <Element kType, int kRuns, int kSize, typename Exists, typename IndexOf>
  HIGHWAY_INLINE void write_as(const float (&values)[kRuns][kSize], const Exists& exists,
                               const IndexOf& index_of) const {
    HIGHWAY_UNROLL
    for (int number = 0; number < kRuns; ++number) {
      float bounded[kSize];
      Run<kSize> run{};
      HIGHWAY_UNROLL
      for (int i = 0; i < kSize; ++i) {
        bounded[i] = clamp_or_low(values[number][i], constants_.low, constants_.high);
        run.set_byte(i, rounded_byte(bounded[i], constants_.output_zero_point));
      }
      if (!exists(number)) continue;
      std::byte* place = data_ + size_t{index_of(number)} * size_of(kType);
      if constexpr (is_byte(kType)) {
        run.store(place);
      } else {
        store_floats<kType>(bounded, place);
      }
    }
  }

  std::byte* data_;
  Element type_;
  Constants constants_;
};

// ONNX's QuantizeLinear: clamp(rint(value / scale) + zero_point).
//
// A GPU's division is slow, and slower still for zero. Given the rounded reciprocal, a product and
// two fused steps give the same rounded quotient (Markstein), so long as nothing overflows or
// underflows. Clamping first, and moving an extreme scale by a power of two, ensure that.
class Encoder {
 public:
  HIGHWAY_INLINE Encoder(float scale, int zero_point, Element type)
      : shift_(scale < 0x1p-60f  ? 0x1p64f
               : scale > 0x1p60f ? 0x1p-64f
                                 : 1.0f),
        scale_(unfused_product(clamp_or_low(scale, 0x1p-149f, FLT_MAX), shift_)),
        reciprocal_(1 / scale_),
        low_(unfused_product(static_cast<float>(lowest(type) - zero_point), scale_)),
        high_(unfused_product(static_cast<float>(highest(type) - zero_point), scale_)),
        zero_point_(zero_point) {}

  // The result is in the lowest byte.
  HIGHWAY_INLINE uint32_t operator()(float value) const {
    return rounded_byte(divide(clamp_or_low(unfused_product(value, shift_), low_, high_)),
                        zero_point_);
  }

 private:
  HIGHWAY_INLINE float divide(float value) const {
#if defined(__CUDA_ARCH__) || defined(FP_FAST_FMAF)
    const float estimate = unfused_product(value, reciprocal_);
    return fmaf(fmaf(-estimate, scale_, value), reciprocal_, estimate);
#else
    return value / scale_;
#endif
  }

  float shift_, scale_, reciprocal_, low_, high_;
  int zero_point_;
};

}  // namespace highway_ext::int8::layers
