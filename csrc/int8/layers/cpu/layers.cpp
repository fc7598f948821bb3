// The one loop behind every layer between convolutions: threads share an operation's items.
#include "int8/cpu/unfused.h"

#include "common/cpu/runtime.h"
#include "int8/cpu/widest.h"
#include "int8/layers/plan.h"

namespace highway_ext::int8::layers::cpu {
namespace {

// The number of items that are worth waking a thread for.
constexpr int64_t kGrain = 1024;

// These use fused multiply-adds, which the baseline leaves to the math library.
template <typename Operation>
constexpr bool kFuses = false;
template <int kRun>
constexpr bool kFuses<Join<kRun>> = true;
template <int kRun>
constexpr bool kFuses<Bilinear<kRun>> = true;
template <Element kType>
constexpr bool kFuses<LayerNorm<kType>> = true;

template <typename Operation>
void do_items(const Operation& operation, int64_t begin, int64_t end) {
  const auto loop = [&]() __attribute__((always_inline)) {
    const Operation own = operation;  // Stores of bytes could alias the original's fields.
    for (int64_t item = begin; item < end; ++item) own(static_cast<uint32_t>(item));
  };
  if constexpr (kFuses<Operation>) {
    int8::cpu::with_widest([&](auto set) { set.run(loop); });
  } else {
    loop();
  }
}

}  // namespace

void run(const Layer& layer) {
  plan(layer, [](const auto& operation) {
    parallel_for(0, operation.items, kGrain,
                 [&](int64_t begin, int64_t end) { do_items(operation, begin, end); });
  });
}

}  // namespace highway_ext::int8::layers::cpu
