// How the staging jobs read and write a few adjacent elements, of the layer's dtype or float32.
#pragma once

#include "common/cuda/numeric.cuh"

namespace highway_ext::rnn::cuda {

inline constexpr int kCopied = 8;  // elements that a thread takes

// Calls `function` with `data` as a pointer to T, or to float.
template <typename T, typename Function>
__device__ __forceinline__ void with_typed(const void* data, Dtype dtype, Function function) {
  if constexpr (sizeof(T) == 2) {
    if (dtype == Dtype::kFloat32) return function(static_cast<float*>(const_cast<void*>(data)));
  }
  function(static_cast<T*>(const_cast<void*>(data)));
}

template <typename Element>
__device__ bool is_whole_run(const Element* first, int64_t count) {
  return count >= kCopied && reinterpret_cast<uintptr_t>(first) % sizeof(uint4) == 0;
}

// Reads at most `count` elements, and leaves the other values as they are.
template <typename Element, typename Acc>
__device__ void read_run(const Element* from, int64_t stride, int64_t count,
                         Acc (&values)[kCopied]) {
  if (stride == 1 && is_whole_run(from, count)) {
    const auto run = *reinterpret_cast<const Vector<Element, kCopied>*>(from);
#pragma unroll
    for (int i = 0; i < kCopied; ++i) values[i] = to_acc(run[i]);
    return;
  }
#pragma unroll
  for (int i = 0; i < kCopied; ++i) {
    if (i < count) values[i] = to_acc(from[i * stride]);
  }
}

template <typename Element, typename Acc>
__device__ void write_run(Element* to, int64_t count, const Acc (&values)[kCopied]) {
  Vector<Element, kCopied> run;
#pragma unroll
  for (int i = 0; i < kCopied; ++i) run[i] = from_acc<Element>(values[i]);
  if (is_whole_run(to, count)) {
    *reinterpret_cast<Vector<Element, kCopied>*>(to) = run;
    return;
  }
#pragma unroll
  for (int i = 0; i < kCopied; ++i) {
    if (i < count) to[i] = run[i];
  }
}

}  // namespace highway_ext::rnn::cuda
