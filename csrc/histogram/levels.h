// The levels of a type of up to 16 bits: its values in rising order, with no NaN and one zero.
//
// A table in Form::kLevels has an entry for each. Its summary holds the lowest and the highest, so
// infinities tell a floating type, and the table's length tells which.
#pragma once

#include "histogram/args.h"
#include "histogram/arithmetic.h"

namespace highway_ext::histogram {

class Levels {
 public:
  // `type` has at most 16 bits.
  HIGHWAY_INLINE static Levels of(Element type) {
    if (type == Element::kFloat16) return {-kInfinity, 2 * kFloat16Infinity};
    if (type == Element::kBFloat16) return {-kInfinity, 2 * kBFloat16Infinity};
    const uint32_t last = is_byte(type) ? 0xff : 0xffff;
    const bool is_signed = type == Element::kInt8 || type == Element::kInt16;
    return {is_signed ? -0.5 * (last + 1) : 0, last};
  }

  HIGHWAY_INLINE Levels(double low, uint32_t last) : low_(low), last_(last) {}

  HIGHWAY_INLINE uint32_t last() const { return last_; }
  HIGHWAY_INLINE bool floating() const { return low_ == -kInfinity; }

  HIGHWAY_INLINE double value(uint32_t level) const {
    if (!floating()) return low_ + level;
    return level < zero() ? -magnitude(zero() - level) : magnitude(level - zero());
  }

  // How many levels are at most `limit`.
  HIGHWAY_INLINE uint32_t up_to(double limit) const {
    return first_where(0U, last_ + 1, [&](uint32_t level) { return value(level) > limit; });
  }

  // A level's bits in memory. Those of the zero of a floating type have no sign.
  HIGHWAY_INLINE uint32_t bits(uint32_t level) const {
    if (!floating()) return (low_ < 0 ? level ^ (zero() + 1) : level);
    return level < zero() ? kSign | (zero() - level) : level - zero();
  }

  // The level of 16 bits in memory. That of a NaN is past the last.
  HIGHWAY_INLINE uint32_t of_bits(uint32_t bits) const {
    if (!floating()) return low_ < 0 ? bits ^ kSign : bits;
    const uint32_t size = bits & (kSign - 1);
    return size > zero() ? last_ + 1 : bits >= kSign ? zero() - size : zero() + size;
  }

  static constexpr uint32_t kSign = 0x8000;  // of a floating type

 private:
  static constexpr uint32_t kFloat16Infinity = 0x7c00, kBFloat16Infinity = 0x7f80;

  HIGHWAY_INLINE uint32_t zero() const { return last_ / 2; }

  HIGHWAY_INLINE double magnitude(uint32_t bits) const {
    if (zero() == kBFloat16Infinity) return bit_cast<float>(bits << 16);
    if (bits >= kFloat16Infinity) return kInfinity;
    constexpr uint32_t kLeastNormal = 0x400, kExponentBias = (127 - 15) << 23;
    return bits < kLeastNormal ? bits * 0x1p-24 : bit_cast<float>((bits << 13) + kExponentBias);
  }

  double low_;
  uint32_t last_;
};

}  // namespace highway_ext::histogram
