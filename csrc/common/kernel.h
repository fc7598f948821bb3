// Declares a kernel that has a CPU and a GPU version. This header needs neither torch nor CUDA.
#pragma once

namespace highway_ext {

struct CudaContext;  // defined in common/cuda/context.h

}  // namespace highway_ext

// Write this in a family's args.h, after the struct `Args`. It declares cpu::name and cuda::name,
// which the family defines in its cpu/ and cuda/ folders. It also declares the overloads by which
// run_kernel (common/dispatch.h) finds the two from the type of their argument.
#define HIGHWAY_DECLARE_KERNEL(name, Args)                                \
  namespace cpu {                                                         \
  void name(const Args& args);                                            \
  }                                                                       \
  namespace cuda {                                                        \
  void name(const Args& args, const CudaContext& context);                \
  }                                                                       \
  inline void run_on_cpu(const Args& args) { cpu::name(args); }           \
  inline void run_on_cuda(const Args& args, const CudaContext& context) { \
    cuda::name(args, context);                                            \
  }                                                                       \
  static_assert(true, "the macro is followed by a semicolon")
