// Whole faulty versions of an activation of any dtype, each as one row of bytes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/kernel.h"
#include "common/portable.h"

namespace highway_ext::faults::rows {

struct Version {
  int image;  // its row of `clean`
  int held;   // its row of `rows`, or -1 if it is clean
};

// There is at least one version, and a row has at least one byte.
struct Rows {
  const std::byte *clean, *rows;  // contiguous
  int64_t row_bytes;
  const Version* versions;
  int count;

  HIGHWAY_INLINE const std::byte* clean_of(int number) const {
    return clean + versions[number].image * row_bytes;
  }
  HIGHWAY_INLINE const std::byte* row_of(int number) const {
    const int held = versions[number].held;
    return held < 0 ? clean_of(number) : rows + held * row_bytes;
  }
};

struct GatherArgs {
  Rows rows;
  std::byte* output;  // [count, row_bytes]
};
HIGHWAY_DECLARE_KERNEL(gather, GatherArgs);

struct CompareArgs {
  Rows rows;
  int* differs;  // [count], zero on entry
};
HIGHWAY_DECLARE_KERNEL(compare, CompareArgs);

}  // namespace highway_ext::faults::rows
