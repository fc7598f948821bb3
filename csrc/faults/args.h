// What the kernels that apply faults are given. Every value here has been checked.
//
// The convolution's own kernels know nothing of faults. A stored value is struck before or after
// them, and a chain that a fault touches is then run again.
#pragma once

#include "common/kernel.h"
#include "conv/args.h"

namespace highway_ext::faults {

// All that happens to one value. Any run of flips, stuck bits and given values comes to this form.
struct Strike {
  int64_t place;
  uint64_t keep, toggle;

  template <typename Bits>
  HIGHWAY_INLINE Bits operator()(Bits bits) const {
    return static_cast<Bits>((bits & keep) ^ toggle);
  }
};

// In order of place, which no two share, on the device that does the work.
struct Strikes {
  const Strike* list;
  int64_t count;
};

// A place counts elements from `data`.
struct StrikeArgs {
  std::byte* data;
  int element_bytes;
  Strikes strikes;

  HIGHWAY_INLINE void strike(int64_t i) const {
    if (element_bytes == 1) return strike_as<uint8_t>(strikes.list[i]);
    if (element_bytes == 2) return strike_as<uint16_t>(strikes.list[i]);
    if (element_bytes == 4) return strike_as<uint32_t>(strikes.list[i]);
    strike_as<uint64_t>(strikes.list[i]);
  }

  template <typename Bits>
  HIGHWAY_INLINE void strike_as(const Strike& strike) const {
    Bits& bits = reinterpret_cast<Bits*>(data)[strike.place];
    bits = strike(bits);
  }
};
HIGHWAY_DECLARE_KERNEL(strike, StrikeArgs);

// The moments of one step, in order.
enum Moment : uint8_t { kInputOperand, kWeightOperand, kAccumulator, kMoments };

// Planes (one channel of one image) and chains are numbered as in a contiguous output.
// The bias comes after the last step.
HIGHWAY_INLINE int64_t place_in_filter(const conv::ConvolveArgs& args, int64_t plane, int step) {
  return plane * (args.steps() + 1) + step;
}

HIGHWAY_INLINE int64_t place_in_chain(const conv::ConvolveArgs& args, int64_t chain, int step,
                                      Moment moment) {
  return (chain * args.steps() + step) * kMoments + moment;
}

struct ReplayArgs {
  conv::ConvolveArgs args;
  Strikes in_filters;  // that one image has a copy of
  Strikes in_chains;
  const int64_t* planes;  // whose every chain is run again
  const int64_t* chains;  // in other planes
  int64_t plane_count, chain_count;

  HIGHWAY_INLINE int pixels() const { return args.output.height * args.output.width; }
  HIGHWAY_INLINE int64_t replays() const { return chain_count + plane_count * pixels(); }

  HIGHWAY_INLINE int64_t chain_of(int64_t replay) const {
    if (replay < chain_count) return chains[replay];
    replay -= chain_count;
    return planes[replay / pixels()] * pixels() + replay % pixels();
  }
};
HIGHWAY_DECLARE_KERNEL(replay, ReplayArgs);

}  // namespace highway_ext::faults
