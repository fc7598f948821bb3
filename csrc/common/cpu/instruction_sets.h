// The instruction sets that the CPU kernels are compiled for.
//
// A kernel is written once, over the compiler's generic vectors, and all of it is force-inlined
// into a set's `run`. Only `run` carries a target, so no wide instruction can leak into a function
// that an older processor might call.
#pragma once

#include <tuple>

namespace highway_ext {

// SSE2 on x86-64, and NEON on Arm.
struct Baseline {
  static constexpr const char* kName = "baseline";
  static constexpr int kVectorBytes = 16;

  static bool available() { return true; }

  template <typename Kernel, typename... Args>
  [[gnu::noinline]] static void run(const Kernel& kernel, Args&... args) {
    kernel(args...);
  }
};

#ifdef __x86_64__

struct Avx2 {
  static constexpr const char* kName = "avx2";
  static constexpr int kVectorBytes = 32;

  static bool available() {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  }

  template <typename Kernel, typename... Args>
  [[gnu::noinline, gnu::target("avx2,fma")]] static void run(const Kernel& kernel, Args&... args) {
    kernel(args...);
  }
};

struct Avx512 {
  static constexpr const char* kName = "avx512";
  static constexpr int kVectorBytes = 64;

  static bool available() { return Avx2::available() && __builtin_cpu_supports("avx512f"); }

  template <typename Kernel, typename... Args>
  [[gnu::noinline, gnu::target("avx512f,fma")]] static void run(const Kernel& kernel,
                                                                Args&... args) {
    kernel(args...);
  }
};

using InstructionSets = std::tuple<Avx512, Avx2, Baseline>;  // the best first

#else

using InstructionSets = std::tuple<Baseline>;

#endif

}  // namespace highway_ext
