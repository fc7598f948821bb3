// Says which tiers the architecture being compiled supports. A kernel's body is guarded by one of
// these macros, and the host checks Device::tier before it launches that kernel.
#pragma once

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
#define HIGHWAY_HAS_AMPERE 1
#else
#define HIGHWAY_HAS_AMPERE 0
#endif

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define HIGHWAY_HAS_HOPPER 1
#else
#define HIGHWAY_HAS_HOPPER 0
#endif

// Lets a kernel take its parameter's address without copying it. Pascal lacks this, and copies it.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#define HIGHWAY_GRID_CONSTANT
#else
#define HIGHWAY_GRID_CONSTANT __grid_constant__
#endif
