// The arguments of the kernels that apply faults. Every value here has been checked.
//
// The convolution's own kernels know nothing of faults. A stored value is corrupted before or after
// they run. A chain (see conv/args.h) that has a fault inside it is then *replayed*, which means
// that it is computed again with the fault.
#pragma once

#include "common/arithmetic.h"
#include "common/kernel.h"
#include "conv/args.h"
#include "faults/lattice.h"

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

// Corrupts stored values: those of a list, or else those of one slice. A position is an offset from
// `data`, in elements.
struct CorruptArgs {
  std::byte* data;
  int element_bytes;
  Corruptions corruptions;
  Lattice slice;
  Corruption in_slice;

  HIGHWAY_INLINE int64_t count() const { return corruptions.list ? corruptions.count : slice.size; }

  HIGHWAY_INLINE void corrupt(int64_t i) const {
    const Corruption corruption =
        corruptions.list ? corruptions.list[i]
                         : Corruption{slice.at(i), in_slice.and_mask, in_slice.xor_mask};
    if (element_bytes == 1) return corrupt_as<uint8_t>(corruption);
    if (element_bytes == 2) return corrupt_as<uint16_t>(corruption);
    if (element_bytes == 4) return corrupt_as<uint32_t>(corruption);
    corrupt_as<uint64_t>(corruption);
  }

  template <typename Bits>
  HIGHWAY_INLINE void corrupt_as(const Corruption& corruption) const {
    Bits& bits = reinterpret_cast<Bits*>(data)[corruption.position];
    bits = corruption(bits);
  }
};
HIGHWAY_DECLARE_KERNEL(corrupt, CorruptArgs);

// The sites within one step of a chain, in the order in which they are used. The last is the stored
// weight or bias that the step reads.
enum StepSite : uint8_t { kInputOperand, kWeightOperand, kAccumulator, kInFilter };
inline constexpr int kStepSites = kInFilter;

// These two give a position to each value that a replay reads. Planes (one channel of one image)
// and chains are numbered as in a contiguous output. The bias comes after a filter's last step.
HIGHWAY_INLINE int64_t position_in_filter(const conv::ConvolveArgs& args, int64_t plane, int step) {
  return plane * (args.steps() + 1) + step;
}

HIGHWAY_INLINE int64_t position_in_chain(const conv::ConvolveArgs& args, int64_t chain, int step,
                                         StepSite site) {
  return (chain * args.steps() + step) * kStepSites + site;
}

// One fault in many steps of many chains.
struct ChainSlice {
  int first_image, images;
  Lattice outputs;  // in one contiguous image
  Lattice steps;
  StepSite site;
  Corruption effect;
  int64_t chains_before;  // in all the earlier slices

  HIGHWAY_INLINE bool holds(int image, int64_t output) const {
    return image >= first_image && image < first_image + images && outputs.holds(output);
  }
};

// A chain, and the slice that it is replayed for. That is -1 if it is replayed for the lists.
struct Replay {
  int64_t chain;
  int slice;
};

// A corruption in one of the two lists already includes any slice at its position.
struct ReplayArgs {
  conv::ConvolveArgs args;
  Corruptions in_filters;  // in weights and biases, for one image only
  Corruptions in_chains;
  const ChainSlice* slices;  // in the order in which they apply
  const int64_t* planes;     // whose chains are all replayed
  const int64_t* chains;     // that are replayed, in other planes
  int slice_count;
  int64_t plane_count, chain_count, chains_in_slices;

  HIGHWAY_INLINE int pixels() const { return args.output.height * args.output.width; }
  HIGHWAY_INLINE int64_t outputs() const { return int64_t{args.output.channels} * pixels(); }
  HIGHWAY_INLINE int64_t listed() const { return chain_count + plane_count * pixels(); }
  HIGHWAY_INLINE int64_t replays() const { return listed() + chains_in_slices; }

  HIGHWAY_INLINE Replay at(int64_t number) const {
    if (number < chain_count) return {chains[number], -1};
    if (number < listed()) {
      number -= chain_count;
      return {planes[number / pixels()] * pixels() + number % pixels(), -1};
    }
    number -= listed();
    const int own =
        first_where(1, slice_count, [&](int i) { return slices[i].chains_before > number; }) - 1;
    const ChainSlice& slice = slices[own];
    number -= slice.chains_before;
    const int64_t image = slice.first_image + number / slice.outputs.size;
    return {image * outputs() + slice.outputs.at(number % slice.outputs.size), own};
  }
};
HIGHWAY_DECLARE_KERNEL(replay, ReplayArgs);

}  // namespace highway_ext::faults
