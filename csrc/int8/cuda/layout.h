// The layout of the prepared block on a GPU. It holds a Header, the Tables of the output channels,
// each tap's correction for the input zero point, the weights, and the biases. The layout depends
// only on the filter, so every tier can read it.
//
// The dense and stem kernels multiply pixels by a matrix with one row for each output channel:
//   merged group  groups that form one block-diagonal matrix, so that small ones fill a tile
//   chunk         the bytes of a row that are multiplied in one step
//   limb          weight - zero point can need nine bits, and is then the sum of two int8 limbs
//   centring      a depthwise layer, or a dense one without groups, has one limb all the same. It
//                 multiplies by the weights as they are, and subtracts their zero point times the
//                 window's sum
//   pass          one chunk of one limb
//   quad          four taps along a filter row
// The matrix is stored as [merged group][step][row][chunk], already swizzled, so one plain copy
// brings a tile's step to shared memory. Dense steps run over (tap row, pass, tap column). A stem's
// step is two quads of four channels each, and its second limb follows all of its first.
//
// Depthwise weights are stored as [tap row][quad][channel] words.
#pragma once

#include "int8/arithmetic.h"

namespace highway_ext::int8::cuda {

enum class Kind : uint8_t { kDense, kStem, kDepthwise };

inline constexpr int kVectorBytes = 16;  // the widest load or store
inline constexpr int kPanel = 64;        // rows that are permuted together

struct Header {
  Constants constants;
  uint32_t padding;    // the input zero point, in every byte
  int32_t overflowed;  // a channel that has had an int32 output out of range, or else -1
};

// A table has a 32-bit entry for each row, and a layer has only as many tables as it needs.
//
// value = (sum + offset) * multiplier. Two limbs can make every centred weight except 255. So a
// channel that may hold 255 is stored negated, which the multiplier's sign records.
enum Table { kOffsets, kMultipliers, kGains, kSlopes, kWeightZeroPoints, kTables };

// A tensor core gives a thread rows 8j + 2q and 8j + 2q + 1 of a panel, where q is its lane % 4.
// This permutation makes those rows 16 adjacent channels, which it can store without a shuffle.
HIGHWAY_INLINE constexpr int channel_of_row(int row) {
  return row / kPanel * kPanel + row % 8 / 2 * 16 + row % kPanel / 8 * 2 + row % 2;
}

// Returns where a channel lies in the tables and the corrections of a dense layer or a stem. The
// four values of q then read adjacent vectors, which shared memory serves at once.
inline constexpr int kTableStep = 16;  // from one of a thread's vectors to its next
HIGHWAY_INLINE constexpr int entry_of_channel(int channel) {
  return channel / kPanel * kPanel + channel % 16 / 4 * kTableStep + channel % kPanel / 16 * 4 +
         channel % 4;
}

// Returns the swizzled offset, which keeps a matrix with rows of `pitch` bytes free of conflicts.
template <typename Int>
HIGHWAY_INLINE constexpr Int swizzle(Int offset, int pitch) {
  return offset ^ (offset / 128 & (pitch / kVectorBytes - 1)) * kVectorBytes;
}

struct Layout {
  Kind kind;
  int merged_groups, merged_inputs, merged_outputs;  // the last may have fewer channels
  int rows;  // a merged group's outputs, rounded up to panels
  int chunk, limbs, passes, tables;
  int64_t steps;
  int64_t tables_at, corrections_at, weights_at, biases_at, bytes;

  HIGHWAY_INLINE int all_rows() const { return merged_groups * rows; }
  bool negates;  // whether any channel may be stored negated

  HIGHWAY_INLINE bool centres() const { return tables > kWeightZeroPoints; }
  HIGHWAY_INLINE int chunk_of(int pass) const { return pass >> (limbs - 1); }
  HIGHWAY_INLINE int64_t step_at(int merged_group, int64_t step) const {
    return weights_at + (merged_group * steps + step) * rows * chunk;
  }
};

// A patch embedding, as a ViT has, would fill few of a chunk's bytes. So each row of its taps is
// *folded* into one pixel's channels, in the weights and in a copy of the input. Any other filter
// is returned as it is. The kernels and `layout_of` are given folded filters.
Filter folded(const Filter& filter);

Layout layout_of(const Filter& filter);

// A stem's block computes a tile of kStemTile outputs, or a stack of them, from a *halo tile*,
// which is the input under those outputs. An entry of it is 16 bytes: the four pixels under a quad.
inline constexpr Pair kStemTile{8, 16};
inline constexpr int kStemChannels = 4;
inline constexpr int kMaxStemSteps = 18;
inline constexpr int kStemSharedBytes = 47 << 10;

// Returns the distance between one quad and the next, in entries of the halo tile.
int stem_quad_gap(const Filter& filter);
Pair stem_halo_tile(const Filter& filter, int stack);
int64_t stem_shared_bytes(const Filter& filter, int stack, int halo_tiles);

}  // namespace highway_ext::int8::cuda
