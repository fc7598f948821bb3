// The floating-point environment of every chain on the CPU.
#pragma once

#include <cfenv>

namespace highway_ext::conv::cpu {

// Restores the default floating-point environment while it lives. Otherwise
// torch.set_flush_denormal would change the results, and only on some threads.
class DefaultArithmetic {
 public:
  DefaultArithmetic() {
    std::fegetenv(&previous_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultArithmetic(const DefaultArithmetic&) = delete;
  DefaultArithmetic& operator=(const DefaultArithmetic&) = delete;
  ~DefaultArithmetic() { std::fesetenv(&previous_); }

 private:
  std::fenv_t previous_{};
};

}  // namespace highway_ext::conv::cpu
