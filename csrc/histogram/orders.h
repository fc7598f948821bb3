// The three ways in which samples are put in order. Each makes an `Entry` of a sample, with an
// unsigned integer `Key` to order it by. No sample has the largest key, which would be a NaN's.
#pragma once

#include "histogram/arithmetic.h"

namespace highway_ext::histogram {

// The values alone.
template <typename RealType>
struct ValueOrder {
  using Real = RealType;
  using Key = Bits<Real>;
  using Entry = Real;
  static constexpr bool kSplit = false;

  HIGHWAY_INLINE static Entry entry(Real value, uint32_t /*position*/) {
    return value + 0;  // -0 becomes 0.
  }
  HIGHWAY_INLINE static Key key(Entry entry) { return ordered_bits(entry); }
  HIGHWAY_INLINE static Real value(Entry entry) { return entry; }
};

// Equal values tie, and each sample remembers where it came from. Only the CPU needs that.
template <typename RealType>
struct KeepOrder {
  using Real = RealType;
  using Key = Bits<Real>;
  struct alignas(2 * sizeof(Key)) Entry {
    Key key;
    uint32_t position;
  };
  static constexpr bool kSplit = false;

  HIGHWAY_INLINE static Entry entry(Real value, uint32_t position) {
    return {ordered_bits(value), position};
  }
  HIGHWAY_INLINE static Key key(const Entry& entry) { return entry.key; }
  HIGHWAY_INLINE static Real value(const Entry& entry) {
    return from_ordered_bits<Real>(entry.key);
  }
  HIGHWAY_INLINE static uint32_t position(const Entry& entry) { return entry.position; }
};

// Equal values go by the hash of their position, so no two keys tie.
template <typename RealType>
struct SplitOrder {
  using Real = RealType;
  using Key = std::conditional_t<sizeof(Real) == 4, uint64_t, unsigned __int128>;
  using Entry = Key;
  static constexpr bool kSplit = true;

  HIGHWAY_INLINE static Key join(Real value, uint32_t hash) {
    return Key{ordered_bits(value)} << 32 | hash;
  }
  HIGHWAY_INLINE static Entry entry(Real value, uint32_t position) {
    return join(value, PositionHash::of(position));
  }
  HIGHWAY_INLINE static Key key(Entry entry) { return entry; }
  HIGHWAY_INLINE static Real value(Entry entry) {
    return from_ordered_bits<Real>(static_cast<Bits<Real>>(entry >> 32));
  }
  HIGHWAY_INLINE static uint32_t position(Entry entry) {
    return PositionHash::position(static_cast<uint32_t>(entry));
  }
};

template <typename Order>
HIGHWAY_INLINE typename Order::Real value_of_key(typename Order::Key key) {
  using Real = typename Order::Real;
  return from_ordered_bits<Real>(static_cast<Bits<Real>>(key >> (Order::kSplit ? 32 : 0)));
}

// Calls `function` with a float or a double.
template <typename Function>
void dispatch_real(bool wide, Function function) {
  wide ? function(double{}) : function(float{});
}

// Calls `function` with a Tying order or a SplitOrder.
template <template <typename> class Tying, typename Function>
void dispatch_order(bool wide, bool split, Function function) {
  dispatch_real(wide, [&](auto real) {
    split ? function(SplitOrder<decltype(real)>{}) : function(Tying<decltype(real)>{});
  });
}

}  // namespace highway_ext::histogram
