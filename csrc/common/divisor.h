// Division by a number that is fixed for a launch, as a multiplication and a shift, after
// Granlund and Montgomery.
#pragma once

#include "common/portable.h"

namespace highway_ext {

class Divisor {
 public:
  struct Result {
    int quotient, remainder;
  };

  Divisor() = default;
  explicit Divisor(int value) : value_(value) {
    while ((int64_t{1} << shift_) < value) ++shift_;
    magic_ = static_cast<uint32_t>((((uint64_t{1} << shift_) - value) << 32) / value + 1);
  }

  HIGHWAY_INLINE int value() const { return value_; }

  // `number` must not be negative.
  HIGHWAY_INLINE Result divide(int number) const {
    const auto bits = static_cast<uint32_t>(number);
    const auto high = static_cast<uint32_t>(uint64_t{bits} * magic_ >> 32);
    const auto quotient = static_cast<int>((high + bits) >> shift_);
    return {quotient, number - quotient * value_};
  }

  // Replaces `number`, which is below 2^31, with the quotient, and returns the remainder.
  HIGHWAY_INLINE uint32_t split(uint32_t& number) const {
    const Result result = divide(static_cast<int>(number));
    number = result.quotient;
    return result.remainder;
  }

 private:
  int value_ = 1;
  uint32_t magic_ = 1;
  int shift_ = 0;
};

}  // namespace highway_ext
