// Chooses the CPU kernels' instruction set: the best available, unless a test forces another.
#pragma once

#include <cstring>
#include <tuple>

#include "common/cpu/instruction_sets.h"

namespace highway_ext {

// Returns the name of the instruction set in use.
const char* instruction_set();

// Forces an instruction set for the whole process. A null name brings back the best one. Returns
// false, and changes nothing, if this processor has no set of that name.
bool force_instruction_set(const char* name);

// Calls `function` with a value of the named set's type, or of the best one's if the name is null.
// Returns whether this processor has it.
template <typename Function>
bool with_instruction_set(const char* name, const Function& function) {
  const auto take = [&](auto set) {
    const bool found = (name == nullptr || std::strcmp(name, set.kName) == 0) && set.available();
    if (found) function(set);
    return found;
  };
  return std::apply([&](auto... sets) { return (take(sets) || ...); }, InstructionSets{});
}

}  // namespace highway_ext
