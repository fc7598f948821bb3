// The arguments of the kernels that apply faults. Every value here has been checked.
//
// The convolution's own kernels know nothing of faults. A stored value is corrupted before or after
// they run. A chain (see conv/args.h) that has a fault inside it is then *replayed*, which means
// that it is computed again with the fault.
#pragma once

#include "common/kernel.h"
#include "conv/args.h"

namespace highway_ext::faults {

// Everything that happens to one value. Any series of bit flips, stuck bits and replacement values
// reduces to one AND followed by one XOR.
struct Corruption {
  int64_t position;
  uint64_t and_mask, xor_mask;

  template <typename Bits>
  HIGHWAY_INLINE Bits operator()(Bits bits) const {
    return static_cast<Bits>((bits & and_mask) ^ xor_mask);
  }
};

// A list on the device that does the work. It is sorted by position, and no position occurs twice.
struct Corruptions {
  const Corruption* list;
  int64_t count;
};

// Corrupts stored values. A position is an offset from `data`, in elements.
struct CorruptArgs {
  std::byte* data;
  int element_bytes;
  Corruptions corruptions;

  HIGHWAY_INLINE void corrupt(int64_t i) const {
    if (element_bytes == 1) return corrupt_as<uint8_t>(corruptions.list[i]);
    if (element_bytes == 2) return corrupt_as<uint16_t>(corruptions.list[i]);
    if (element_bytes == 4) return corrupt_as<uint32_t>(corruptions.list[i]);
    corrupt_as<uint64_t>(corruptions.list[i]);
  }

  template <typename Bits>
  HIGHWAY_INLINE void corrupt_as(const Corruption& corruption) const {
    Bits& bits = reinterpret_cast<Bits*>(data)[corruption.position];
    bits = corruption(bits);
  }
};
HIGHWAY_DECLARE_KERNEL(corrupt, CorruptArgs);

// The sites within one step of a chain, in the order in which they are used.
enum StepSite : uint8_t { kInputOperand, kWeightOperand, kAccumulator, kStepSites };

// These two give a position to each value that a replay reads. Planes (one channel of one image)
// and chains are numbered as in a contiguous output. The bias comes after a filter's last step.
HIGHWAY_INLINE int64_t position_in_filter(const conv::ConvolveArgs& args, int64_t plane, int step) {
  return plane * (args.steps() + 1) + step;
}

HIGHWAY_INLINE int64_t position_in_chain(const conv::ConvolveArgs& args, int64_t chain, int step,
                                         StepSite site) {
  return (chain * args.steps() + step) * kStepSites + site;
}

struct ReplayArgs {
  conv::ConvolveArgs args;
  Corruptions in_filters;  // in weights and biases, for one image only
  Corruptions in_chains;
  const int64_t* planes;  // whose chains are all replayed
  const int64_t* chains;  // that are replayed, in other planes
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
