// Patches hold many faulty versions of one activation, each only where it may differ from the clean
// activation.
//
// A *version* is a clean image in which one box of pixels is replaced. The boxes' pixels are
// numbered box by box and row by row, and are stored in a [blocks, channels, 1, block pixels]
// tensor. So any operation on single pixels takes that tensor as it would a batch of images.
// `gather` is an im2col that brings each window into one pixel. That turns a convolution into a 1 x
// 1 convolution with the same chains.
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

// `held` is the box that is stored, and may be empty. `wanted` is the box to compute. Each
// version's wanted pixels start where those of the version before it end.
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

  // Returns the version that a wanted pixel belongs to. The first version starts at pixel 0.
  HIGHWAY_INLINE int owner_of(int pixel) const {
    return first_where(1, count, [&](int i) { return versions[i].wanted.first_pixel > pixel; }) - 1;
  }
};

struct Window {
  Pair size, stride, padding, dilation;
  uint64_t outside;  // the bits that padding holds

  HIGHWAY_INLINE int taps() const { return size.y * size.x; }
};

// Gathers windows. Here a wanted box is in the coordinates of the convolution's output.
struct GatherArgs {
  Patches patches;
  Window window;
  Images output;  // contiguous [blocks, channels * taps, 1, block pixels]
};
HIGHWAY_DECLARE_KERNEL(gather, GatherArgs);

// Finds where each version differs from the clean image. A wanted box is in image coordinates.
struct CompareArgs {
  Patches patches;
  int pixels;  // that are wanted
  // [count, 4], zero on entry. It receives the bounding box of each version's differing pixels, as
  // the distance from each side of the box to the opposite side of the image. In that form a box
  // grows by taking maxima, and stays zero if no pixel differs.
  int* extents;
};
HIGHWAY_DECLARE_KERNEL(compare, CompareArgs);

}  // namespace highway_ext::faults::patches
