// The prepared block on a GPU: a Header, a Term for each output channel, each tap's share of
// the input zero point, the weights, and the biases. It depends on the filter alone, so every tier
// reads it.
//
// The dense and stem kernels multiply pixels by a matrix with one row for each output channel:
//   bundle  groups that are multiplied as one block-diagonal matrix, so that small ones fill a tile
//   chunk   the bytes of a row that are multiplied in one step
//   plane   weight - zero point can need nine bits, and is then the sum of two int8 planes
//   pass    a chunk of one plane
// The matrix is stored as [bundle][step][row][chunk], already swizzled, so that a tile's step is
// one plain copy to shared memory. Dense steps count (tap row, pass, tap column). A stem's
// step is two quads, a quad being four taps along a row, of four channels each; its planes
// follow each other.
//
// Depthwise weights are stored as [tap row][quad][channel] words.
#pragma once

#include "int8/arithmetic.h"

namespace highway_ext::int8::cuda {

enum class Kind : uint8_t { kDense, kStem, kDepthwise };

inline constexpr int kPiece = 16;  // bytes that move as one
inline constexpr int kPanel = 64;  // rows that are permuted together

struct Header {
  Constants constants;
  uint32_t padding;    // the input zero point, in every byte
  int32_t overflowed;  // a channel that has had an int32 output out of range, or else -1
};

// output = (sum + offset) * multiplier. The one nine-bit value that two planes cannot make is 255,
// so a channel that may hold it is stored negated, and the multiplier's sign says so.
struct alignas(8) Term {
  int32_t offset;
  float multiplier;
};

// A tensor core gives a thread rows 8j + 2q and 8j + 2q + 1 of a panel, q being its place in its
// quad. In this order those are 16 adjacent channels, which it can store without an exchange.
HIGHWAY_INLINE constexpr int channel_of_row(int row) {
  return row / kPanel * kPanel + row % 8 / 2 * 16 + row % kPanel / 8 * 2 + row % 2;
}

// Where byte `offset` of a matrix lies, if its rows of `pitch` bytes are free of bank conflicts.
template <typename Int>
HIGHWAY_INLINE constexpr Int swizzle(Int offset, int pitch) {
  return offset ^ (offset / 128 & (pitch / kPiece - 1)) * kPiece;
}

struct Layout {
  Kind kind;
  int bundles, bundle_inputs, bundle_outputs;  // the last bundle may have fewer channels
  int rows;                                    // of a bundle: its outputs, in whole panels
  int chunk, planes, passes;
  int64_t steps;
  int64_t terms_at, shares_at, weights_at, biases_at, bytes;

  HIGHWAY_INLINE int all_rows() const { return bundles * rows; }
  HIGHWAY_INLINE int chunk_of(int pass) const { return pass >> (planes - 1); }
  HIGHWAY_INLINE int64_t step_at(int bundle, int64_t step) const {
    return weights_at + (bundle * steps + step) * rows * chunk;
  }
};

Layout layout_of(const Filter& filter);

// A stem's block computes tiles of kStemTile outputs, or several stacked, from a patch of input.
// An entry of the patch is a piece: the four pixels under a quad of taps.
inline constexpr Pair kStemTile{8, 16};
inline constexpr int kStemChannels = 4;
inline constexpr int kMaxStemSteps = 18;
inline constexpr int kStemSharedBytes = 47 << 10;

// How many entries along the patch one quad of taps is from the next.
int stem_quad_gap(const Filter& filter);
Pair stem_patch(const Filter& filter, int stack);
int64_t stem_shared_bytes(const Filter& filter, int stack, int patches);

}  // namespace highway_ext::int8::cuda
