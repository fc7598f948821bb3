// Patches: many faulty versions of one activation, each stored only where it may not be clean.
//
// A version is a clean image with one box of pixels replaced. The boxes' pixels are numbered one
// box after another, row by row, and lie in a [blocks, channels, 1, block pixels] tensor. So any
// operation on single pixels takes that tensor as it would a batch of images. A window is brought
// into one pixel by `gather`, which makes a convolution a 1 x 1 one, with the same chains.
#pragma once

#include "common/arithmetic.h"
#include "common/images.h"
#include "common/kernel.h"

namespace highway_ext::faults::patches {

struct Box {
  int top, left, height, width;
  int first_pixel;

  HIGHWAY_INLINE bool holds(int pixel) const { return pixel - first_pixel < height * width; }
  HIGHWAY_INLINE Pair place_of(int pixel) const {
    return {top + (pixel - first_pixel) / width, left + (pixel - first_pixel) % width};
  }
};

// `wanted` boxes follow one another in the order of their pixels. A `held` one may be empty.
struct Version {
  int image;
  Box held, wanted;
};

struct Patches {
  Images clean;   // contiguous
  Images pixels;  // contiguous [blocks, channels, 1, block pixels]
  int element_bytes;
  const Version* versions;
  int count;

  // The last version that starts at or before a wanted pixel. The first starts at 0.
  HIGHWAY_INLINE int owner_of(int pixel) const {
    return first_where(1, count, [&](int i) { return versions[i].wanted.first_pixel > pixel; }) - 1;
  }
};

struct Window {
  Pair size, stride, padding, dilation;
  uint64_t outside;  // the bits that padding holds

  HIGHWAY_INLINE int taps() const { return size.y * size.x; }
};

// A wanted box is of the window's positions.
struct GatherArgs {
  Patches patches;
  Window window;
  Images output;  // contiguous [blocks, channels * taps, 1, block pixels]
};
HIGHWAY_DECLARE_KERNEL(gather, GatherArgs);

// A wanted box is of the image's pixels.
struct CompareArgs {
  Patches patches;
  int pixels;  // that are wanted
  // [count, 4], zeroed: for each side of the smallest box round the pixels that differ, the
  // distance to the image's far side. So it stays zero if none differs, and grows by maxima.
  int* reaches;
};
HIGHWAY_DECLARE_KERNEL(compare, CompareArgs);

}  // namespace highway_ext::faults::patches
