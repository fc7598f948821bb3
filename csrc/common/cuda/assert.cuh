// A device-side assertion, for a bad value that only the GPU can see.
//
// As with PyTorch's indexing, the message goes to standard error, the kernel stops, and every later
// CUDA call in the process raises. The host does not wait for the check.
#pragma once

#include <cstdio>

// <cassert> declares it only without NDEBUG, and a user's flags must not switch the checks off.
extern "C" __host__ __device__ void __assert_fail(const char* message, const char* file,
                                                  unsigned line, const char* function) noexcept
    __attribute__((__noreturn__));

// `message` is a literal that names the argument and what was expected. The rest are printf's
// arguments, and show the value. Both are function calls, which make ptxas serialize wgmma and can
// cost registers, so a check belongs in a kernel that prepares, or ahead of a kernel's main loop.
#define HIGHWAY_DEVICE_CHECK(condition, message, ...)       \
  do {                                                      \
    if (!(condition)) {                                     \
      printf(__VA_ARGS__);                                  \
      __assert_fail(message, __FILE__, __LINE__, __func__); \
    }                                                       \
  } while (false)
