// The one loop behind every layer between convolutions: threads share an operation's items.
#include "common/cpu/runtime.h"
#include "int8/layers/plan.h"

namespace highway_ext::int8::layers::cpu {

// The number of items that are worth waking a thread for.
constexpr int64_t kGrain = 1024;

void run(const Layer& layer) {
  plan(layer, [](const auto& operation) {
    parallel_for(0, operation.items, kGrain, [&](int64_t begin, int64_t end) {
      const auto own = operation;  // Stores of bytes could alias the original's fields.
      for (int64_t item = begin; item < end; ++item) own(static_cast<uint32_t>(item));
    });
  });
}

}  // namespace highway_ext::int8::layers::cpu
