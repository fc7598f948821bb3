#include "common/cuda/turing.h"

#include <map>

#include "common/cuda/launch.cuh"

namespace highway_ext {
namespace {

constexpr int kTuring = 75;
// The small Turing chips, as in a GTX 1660, accept mma but have no tensor cores. None has more
// multiprocessors than this, and every other Turing card has.
constexpr int kMostWithoutTensorCores = 24;

// This kernel is never launched. Its attributes tell which code the driver picked for a card.
__global__ void turing_probe() {}

}  // namespace

bool has_turing_tensor_cores() {
  thread_local std::map<const Device*, bool> answers;
  const Device& device = current_device();
  if (const auto found = answers.find(&device); found != answers.end()) return found->second;
  cudaFuncAttributes code{};
  check_cuda(cudaFuncGetAttributes(&code, turing_probe), "loading the kernels");
  const bool is_small =
      code.binaryVersion == kTuring && device.multiprocessors <= kMostWithoutTensorCores;
  return answers[&device] = code.ptxVersion >= kTuring && !is_small;
}

}  // namespace highway_ext
