// Tells Turing from Pascal and Volta, which share its tier but not its mma instructions.
#pragma once

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 750
#define HIGHWAY_HAS_TURING 1
#else
#define HIGHWAY_HAS_TURING 0
#endif

namespace highway_ext {

// Returns whether the current card has Turing's tensor cores or later ones, and this build has code
// for them.
bool has_turing_tensor_cores();

}  // namespace highway_ext
