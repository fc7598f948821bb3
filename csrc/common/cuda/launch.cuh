// Launching a kernel, and turning a CUDA error into an exception.
#pragma once

#include <cuda_runtime.h>

#include <set>
#include <stdexcept>
#include <string>
#include <tuple>

#include "common/cuda/device.h"

namespace highway_ext {

inline void check_cuda(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears the error, or the next CUDA call would report it again.
  const std::string message =
      std::string("highway_ext: CUDA error while ") + doing + ": " + cudaGetErrorString(status);
  if (status == cudaErrorCooperativeLaunchTooLarge || status == cudaErrorInvalidClusterSize ||
      status == cudaErrorLaunchOutOfResources) {
    throw OutOfResources(message);
  }
  throw std::runtime_error(message);
}

// Builds a launch, as in Launch(blocks, threads, stream).with_shared(bytes).run(kernel, args).
class Launch {
 public:
  Launch(dim3 blocks, dim3 threads, cudaStream_t stream)
      : config_{blocks, threads, 0, stream, &attribute_, 0} {}
  Launch(const Launch&) = delete;

  Launch& with_shared(int bytes) {
    config_.dynamicSmemBytes = bytes;
    return *this;
  }

  Launch& in_clusters_of(unsigned blocks) {
    attribute_.id = cudaLaunchAttributeClusterDimension;
    attribute_.val.clusterDim = {blocks, 1, 1};
    config_.numAttrs = 1;
    return *this;
  }

  // The kernel starts only when all its blocks can be resident, so they may wait for each other.
  Launch& cooperatively() {
    attribute_.id = cudaLaunchAttributeCooperative;
    attribute_.val.cooperative = 1;
    config_.numAttrs = 1;
    return *this;
  }

  // Programmatic dependent launch: on Hopper the kernel may start before the one ahead of it in the
  // stream has ended. It must call ptx::griddepcontrol_launch_and_wait before it uses global
  // memory.
  Launch& with_dependent_launch() {
    attribute_.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute_.val.programmaticStreamSerializationAllowed = 1;
    config_.numAttrs = current_device().tier == Tier::kHopper ? 1 : 0;
    return *this;
  }

  const cudaLaunchConfig_t& config() const { return config_; }

  // Raises a kernel's limits on shared memory and cluster size. The limits belong to the kernel and
  // not to a launch, so every host thread must set the same values.
  template <typename Kernel>
  void raise_limits(Kernel kernel, int shared_bytes) const {
    cudaFuncAttributes attributes{};
    check_cuda(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
    shared_bytes -= static_cast<int>(attributes.sharedSizeBytes);
    check_cuda(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
        "raising a kernel's shared memory limit");
    if (is_clustered()) {
      check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
                 "raising a kernel's cluster size limit");
    }
  }

  template <typename Kernel, typename... Arguments>
  void run(Kernel kernel, const Arguments&... arguments) const {
    if (config_.dynamicSmemBytes > kDefaultSharedBytes || is_clustered()) raise_limits_once(kernel);
    check_cuda(cudaLaunchKernelEx(&config_, kernel, arguments...), "launching a kernel");
  }

 private:
  // Any kernel may have 48 KB of shared memory, of which its static variables take a little.
  static constexpr size_t kDefaultSharedBytes = 44 << 10;

  bool is_clustered() const { return attribute_.id == cudaLaunchAttributeClusterDimension; }

  // The limits last as long as the card's context. Each thread keeps its own record of the kernels
  // that it has prepared, so no lock is needed.
  template <typename Kernel>
  void raise_limits_once(Kernel kernel) const {
    thread_local std::set<std::tuple<const Device*, const void*, bool>> raised;
    const Device& device = current_device();
    const std::tuple key(&device, reinterpret_cast<const void*>(kernel), is_clustered());
    if (raised.count(key) > 0) return;
    raise_limits(kernel, device.shared_bytes);
    raised.insert(key);
  }

  cudaLaunchAttribute attribute_{};
  cudaLaunchConfig_t config_;
};

}  // namespace highway_ext
