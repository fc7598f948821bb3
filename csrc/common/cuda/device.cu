#include <map>
#include <mutex>

#include "common/cuda/device.h"
#include "common/cuda/launch.cuh"
#include "common/cuda/limits.h"
#include "common/cuda/tier.cuh"

namespace highway_ext {
namespace {

constexpr int kThreadsPerTier = 32;
constexpr int kProbeThreads = kThreadsPerTier * (1 + HIGHWAY_HAS_AMPERE + HIGHWAY_HAS_HOPPER);

// This kernel is never launched. Its launch bound differs by tier, which tells the host which
// tier's code the driver picked for a card.
__global__ void __launch_bounds__(kProbeThreads) probe() {}

int attribute(cudaDeviceAttr name, int index) {
  int value = 0;
  check_cuda(cudaDeviceGetAttribute(&value, name, index), "reading the card's properties");
  return value;
}

Tier compiled_tier(int index) {
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, probe);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    cudaGetLastError();
    throw std::runtime_error("highway_ext has no code for this card. Rebuild it with " +
                             std::to_string(attribute(cudaDevAttrComputeCapabilityMajor, index)) +
                             "." +
                             std::to_string(attribute(cudaDevAttrComputeCapabilityMinor, index)) +
                             " in TORCH_CUDA_ARCH_LIST.");
  }
  check_cuda(status, "loading the kernels");
  return static_cast<Tier>(attributes.maxThreadsPerBlock / kThreadsPerTier - 1);
}

int count_resident_clusters(int blocks, int shared_bytes) {
  Launch launch(blocks, kThreadsPerTier, nullptr);
  launch.with_shared(shared_bytes).in_clusters_of(blocks);
  launch.raise_limits(probe, shared_bytes);
  int count = 0;
  // A partition of a card may be too small for a cluster of this size.
  if (cudaOccupancyMaxActiveClusters(&count, probe, &launch.config()) != cudaSuccess) {
    cudaGetLastError();
    return 0;
  }
  return count;
}

Device describe(int index) {
  Device device{compiled_tier(index),
                attribute(cudaDevAttrMultiProcessorCount, index),
                attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, index),
                attribute(cudaDevAttrCooperativeLaunch, index) != 0,
                {}};
  for (int blocks = 1; device.tier == Tier::kHopper && blocks <= kMaxClusterBlocks; ++blocks) {
    device.resident_clusters[blocks] = count_resident_clusters(blocks, device.shared_bytes);
  }
  return within_limits(device);
}

}  // namespace

const Device& current_device() {
  static std::mutex mutex;
  static std::map<int, Device> devices;
  int index = 0;
  check_cuda(cudaGetDevice(&index), "finding the current device");
  const std::lock_guard lock(mutex);
  const auto found = devices.find(index);
  return found != devices.end() ? found->second : devices[index] = describe(index);
}

}  // namespace highway_ext
