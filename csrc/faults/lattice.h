// The positions that a slice covers, in a form that both devices can count through and search.
#pragma once

#include "common/portable.h"

namespace highway_ext::faults {

// It holds `first + k[0] * strides[0] + k[1] * strides[1] + ...` for every `k[i] < counts[i]`.
struct Lattice {
  static constexpr int kMostAxes = 5;

  int64_t first, last, size;
  int axes;
  int64_t counts[kMostAxes], strides[kMostAxes];  // the longest stride first

  static Lattice of_one(int64_t position) { return {position, position, 1, 0, {}, {}}; }

  void add_axis(int64_t count, int64_t stride) {
    if (count == 1) return;
    int axis = axes++;
    for (; axis > 0 && strides[axis - 1] < stride; --axis) {
      counts[axis] = counts[axis - 1], strides[axis] = strides[axis - 1];
    }
    counts[axis] = count, strides[axis] = stride;
    last += (count - 1) * stride, size *= count;
  }

  // Whether each stride is longer than all that the later axes span, as those of a box are.
  bool is_nested() const {
    int64_t span = 0;
    for (int axis = axes - 1; axis >= 0; --axis) {
      if (strides[axis] <= span) return false;
      span += (counts[axis] - 1) * strides[axis];
    }
    return true;
  }

  HIGHWAY_INLINE int64_t at(int64_t number) const {
    int64_t position = first;
    for (int axis = axes - 1; axis >= 0; --axis) {
      position += number % counts[axis] * strides[axis];
      number /= counts[axis];
    }
    return position;
  }

  // The lattice must be nested.
  HIGHWAY_INLINE bool holds(int64_t position) const {
    if (position < first || position > last) return false;
    int64_t rest = position - first;
    HIGHWAY_NO_UNROLL
    for (int axis = 0; axis < axes; ++axis) {
      const int64_t place = rest / strides[axis];
      if (place >= counts[axis]) return false;
      rest -= place * strides[axis];
    }
    return rest == 0;
  }
};

}  // namespace highway_ext::faults
