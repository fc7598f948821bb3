// The sort recipe for one row, on CUB's radix sort with 32-bit positions.
#include <cub/device/device_radix_sort.cuh>

namespace {

constexpr int kThreads = 256;

__global__ void scatter(const float* values, const int* positions, int count, float* output) {
  const int i = blockIdx.x * kThreads + threadIdx.x;
  if (i < count) output[positions[i]] = values[i];
}

}  // namespace

// `positions` counts up from zero. `sorted` and `order` are room for a row, and `workspace` is
// CUB's. Returns a CUDA error code.
extern "C" int match_row(const float* x, const float* reference, const int* positions,
                         float* sorted, int* order, void* workspace, float* output,
                         size_t workspace_bytes, int count, cudaStream_t stream) {
  using Sort = cub::DeviceRadixSort;
  constexpr int kBits = 32;
  cudaError_t error = Sort::SortPairs(workspace, workspace_bytes, x, sorted, positions, order,
                                      count, 0, kBits, stream);
  if (error != cudaSuccess) return error;
  error = Sort::SortKeys(workspace, workspace_bytes, reference, sorted, count, 0, kBits, stream);
  if (error != cudaSuccess) return error;
  scatter<<<(count + kThreads - 1) / kThreads, kThreads, 0, stream>>>(sorted, order, count, output);
  return cudaGetLastError();
}
