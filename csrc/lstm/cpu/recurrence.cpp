// Picks the instance of the kernels for this processor, and for a layer's dtype and cell.
#include "lstm/cpu/recurrence.h"

#include <array>
#include <atomic>
#include <cstring>
#include <tuple>

#include "common/cpu/instruction_sets.h"
#include "lstm/cpu/backward.h"
#include "lstm/cpu/forward.h"
#include "lstm/cpu/simd.h"

namespace highway_ext::lstm::cpu {
namespace {

template <template <typename> class Kernel, typename Target, typename Scalar, typename Args>
void dispatch_cell(const Args& args) {
  if (args.layer.highway) return Kernel<KernelConfig<Target, Scalar, true>>(args).run();
  Kernel<KernelConfig<Target, Scalar, false>>(args).run();
}

template <template <typename> class Kernel, typename Target, typename Args>
void dispatch(const Args& args) {
  if (args.layer.dtype == Dtype::kFloat64) return dispatch_cell<Kernel, Target, double>(args);
  dispatch_cell<Kernel, Target, float>(args);
}

struct Variant {
  const char* name;
  bool (*available)();
  void (*forward)(const ForwardArgs&);
  void (*backward)(const BackwardArgs&);
};

template <typename... Targets>
constexpr std::array<Variant, sizeof...(Targets)> variants_of(std::tuple<Targets...> /*targets*/) {
  return {Variant{Targets::kName, Targets::available, dispatch<Forward, Targets>,
                  dispatch<Backward, Targets>}...};
}

constexpr auto kVariants = variants_of(InstructionSets{});

// The available variant of that name, if any; with no name, the best.
const Variant* find_variant(const char* name) {
  for (const Variant& variant : kVariants) {
    const bool wanted = name == nullptr || std::strcmp(name, variant.name) == 0;
    if (wanted && variant.available()) return &variant;
  }
  return nullptr;
}

std::atomic<const Variant*>& chosen() {
  static std::atomic<const Variant*> variant{find_variant(nullptr)};
  return variant;
}

}  // namespace

void recur_forward(const ForwardArgs& args) { chosen().load()->forward(args); }

void recur_backward(const BackwardArgs& args) { chosen().load()->backward(args); }

const char* instruction_set() { return chosen().load()->name; }

bool force_instruction_set(const char* name) {
  const Variant* variant = find_variant(name);
  if (variant != nullptr) chosen() = variant;
  return variant != nullptr;
}

}  // namespace highway_ext::lstm::cpu
