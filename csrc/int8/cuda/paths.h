// Lets a test choose the GPU kernel, and ask which one ran. Both are process-wide.
#pragma once

#include <optional>

#include "common/cuda/context.h"
#include "int8/cuda/generation.h"
#include "int8/cuda/layout.h"

namespace highway_ext::int8::cuda {

// The stream and the card, with whatever a test has forced.
struct Context : CudaContext {
  explicit Context(const CudaContext& context);

  Device device;  // its tier may have been lowered
  Generation generation;
  std::optional<int> tile;  // an index in kTiles, which a dense layer takes if it can
  bool cramped;             // whether even a small input is copied in several slabs
};

struct Kernel {
  Kind kind;
  Generation generation;
  int16_t tile;  // a dense layer's index in kTiles
};

// Makes every card act as one of at most this generation, and sets the last two fields of Context.
void force(Generation generation, std::optional<int> tile, bool cramped);

void record_kernel(Kernel kernel);

// Returns the kernel that the latest convolution took.
std::optional<Kernel> last_kernel();

}  // namespace highway_ext::int8::cuda
