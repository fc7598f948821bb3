// Transposes small blocks between channels-first and channels-last.
#pragma once

#include <cstring>

#include "int8/cpu/layout.h"

namespace highway_ext::int8::cpu {

// The number of neighbouring pixels of a row that are transposed together.
inline constexpr int kRun = 8;

// `block` is [kRows, kSize / kRows], and both are powers of two. Interleaving the two halves
// rotates the bits of each element's index by one place, and is a loop that compilers vectorize.
template <int kRows, typename T, int kSize>
HIGHWAY_INLINE void transpose(T (&block)[kSize]) {
  if constexpr (kRows > 1) {
    T mixed[kSize];
    for (int64_t i = 0; i < kSize / 2; ++i) {
      mixed[2 * i] = block[i];
      mixed[2 * i + 1] = block[kSize / 2 + i];
    }
    transpose<kRows / 2>(mixed);
    std::memcpy(block, mixed, sizeof(block));
  }
}

// Returns where a piece starts. The last piece is moved back so that it ends at `count`.
HIGHWAY_INLINE int64_t overlapped_start(int64_t first, int piece, int64_t count) {
  return std::min(first, count - piece);
}

}  // namespace highway_ext::int8::cpu
