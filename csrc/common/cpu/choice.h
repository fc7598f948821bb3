// Which instruction set a family's kernels use: the best available, unless a test forces another.
#pragma once

#include <atomic>
#include <cstring>
#include <tuple>

#include "common/cpu/instruction_sets.h"

namespace highway_ext {

class InstructionSetChoice {
 public:
  InstructionSetChoice() { force(nullptr); }

  const char* name() const { return name_; }

  // Takes the available set of that name, if there is one; with no name, the best.
  bool force(const char* name) {
    return find(name, [&](auto set) { name_ = set.kName; });
  }

  // Calls `function` with a value of the chosen set's type.
  template <typename Function>
  void visit(const Function& function) const {
    find(name_, function);
  }

 private:
  template <typename Function>
  static bool find(const char* name, const Function& function) {
    const auto take = [&](auto set) {
      const bool found = (name == nullptr || std::strcmp(name, set.kName) == 0) && set.available();
      if (found) function(set);
      return found;
    };
    return std::apply([&](auto... sets) { return (take(sets) || ...); }, InstructionSets{});
  }

  std::atomic<const char*> name_{nullptr};
};

}  // namespace highway_ext
