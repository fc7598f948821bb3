#include "histogram/cuda/paths.h"

#include <atomic>

namespace highway_ext::histogram::cuda {
namespace {

std::atomic<bool> is_cramped{false};

}  // namespace

Context::Context(const CudaContext& context)
    : CudaContext(context), device(current_device()), cramped(is_cramped) {}

void force(bool cramped) { is_cramped = cramped; }

}  // namespace highway_ext::histogram::cuda
