#include "common/cpu/choice.h"

#include <atomic>

namespace highway_ext {
namespace {

std::atomic<const char*> chosen{nullptr};

}  // namespace

const char* instruction_set() {
  if (chosen == nullptr) force_instruction_set(nullptr);
  return chosen;
}

bool force_instruction_set(const char* name) {
  return with_instruction_set(name, [](auto set) { chosen = set.kName; });
}

}  // namespace highway_ext
