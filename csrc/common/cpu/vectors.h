// The compiler's generic vectors, and how they move to and from memory of any alignment.
#pragma once

#include <cstring>

#include "common/portable.h"

namespace highway_ext {

template <typename Scalar, int kBytes>
struct VectorOf {
  using Type [[gnu::vector_size(kBytes)]] = Scalar;
};

template <typename Vector>
HIGHWAY_INLINE Vector load_vector(const void* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof(vector));
  return vector;
}

template <typename Vector>
HIGHWAY_INLINE void store_vector(void* destination, const Vector vector) {
  std::memcpy(destination, &vector, sizeof(vector));
}

}  // namespace highway_ext
