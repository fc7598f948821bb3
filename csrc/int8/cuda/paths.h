// Lets a test choose the GPU kernel, and ask which one ran. Both are process-wide.
#pragma once

#include <optional>

#include "common/cuda/context.h"
#include "common/cuda/device.h"
#include "int8/cuda/layout.h"

namespace highway_ext::int8::cuda {

// The stream and the card, with whatever a test has forced.
struct Context : CudaContext {
  explicit Context(const CudaContext& context);

  Device device;               // its tier may have been lowered
  std::optional<int> columns;  // the forced width of the Hopper kernel's N tiles
  bool cramped;                // whether even a small input is copied in several slabs
};

struct Kernel {
  Kind kind;
  Tier tier;
};

// Makes every card act as one of at most this tier, and sets the last two fields of Context.
void force(Tier tier, std::optional<int> columns, bool cramped);

void record_kernel(Kernel kernel);

// Returns the kernel that the latest convolution took.
std::optional<Kernel> last_kernel();

}  // namespace highway_ext::int8::cuda
