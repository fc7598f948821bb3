// The widest instruction sets that the int8 kernels are compiled for.
#pragma once

#include <cstring>

#include "common/cpu/choice.h"

namespace highway_ext::int8::cpu {

#ifdef __x86_64__

// AVX-512 with the instructions that add up products of 8-bit and 16-bit integers.
struct Vnni {
  static constexpr int kVectorBytes = 64;

  static bool available() {
    return __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512vl");
  }

  template <typename Kernel, typename... Args>
  [[gnu::noinline, gnu::target("avx512vnni,avx512bw,avx512vl,fma")]] static void run(
      const Kernel& kernel, Args&... args) {
    kernel(args...);
  }
};

inline bool uses_vnni() {
  return std::strcmp(instruction_set(), Avx512::kName) == 0 && Vnni::available();
}

// Calls `function` with a value of the widest set that is allowed. Without VNNI that is AVX2.
template <typename Function>
void with_widest(const Function& function) {
  if (uses_vnni()) return function(Vnni{});
  std::strcmp(instruction_set(), Baseline::kName) == 0 ? function(Baseline{}) : function(Avx2{});
}

#else

inline bool uses_vnni() { return false; }

template <typename Function>
void with_widest(const Function& function) {
  function(Baseline{});
}

#endif

}  // namespace highway_ext::int8::cpu
