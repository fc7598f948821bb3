// Working memory for kernels, which know nothing of torch.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <memory>

namespace highway_ext {

// On the current device. It may be dropped as soon as its last use is in the current stream.
inline std::shared_ptr<void> allocate_scratch(size_t bytes) {
  const auto owner =
      std::make_shared<c10::DataPtr>(c10::cuda::CUDACachingAllocator::get()->allocate(bytes));
  return {owner, owner->get()};
}

}  // namespace highway_ext
