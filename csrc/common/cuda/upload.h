// Copies to the device by passing the data as kernel arguments. A CUDA graph stores its kernels'
// arguments, whereas a captured memcpy would read the host's memory again at each replay.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace highway_ext {

// The 32-bit words that one launch copies. They fit the 4 KB that every card allows for arguments.
inline constexpr int kWordsPerLaunch = 1000;

// Copies `words` 32-bit words.
void upload_as_arguments(const void* host, void* device, int64_t words, cudaStream_t stream);

}  // namespace highway_ext
