// Lets a test reach the GPU code for huge inputs with small ones. The setting is process-wide.
#pragma once

#include <cstddef>
#include <memory>

#include "common/cuda/context.h"
#include "common/cuda/device.h"

namespace highway_ext::histogram::cuda {

// The stream and the card, with whatever a test has forced.
struct Context : CudaContext {
  explicit Context(const CudaContext& context);

  template <typename T>
  std::shared_ptr<T> allocate(size_t count) const {
    return std::static_pointer_cast<T>(CudaContext::allocate(count * sizeof(T)));
  }

  Device device;
  // Whether to act as if shared memory were tiny and the splitters unlucky. Small inputs then reach
  // the code for tables in global memory, for several levels of buckets, and for ones that
  // overflow.
  bool cramped;
};

// Sets Context::cramped.
void force(bool cramped);

}  // namespace highway_ext::histogram::cuda
