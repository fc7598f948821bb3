// Runs the fault kernels on the CPU.
#include "common/cpu/runtime.h"
#include "conv/cpu/arithmetic.h"
#include "faults/replay.h"

namespace highway_ext::faults::cpu {
namespace {

// The number of values or multiply-adds that are worth waking a thread for.
constexpr int kGrain = 1 << 14;

}  // namespace

void corrupt(const CorruptArgs& args) {
  parallel_for(0, args.count(), kGrain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) args.corrupt(i);
  });
}

void replay(const ReplayArgs& args) {
  const int grain = ceil_div(kGrain, args.args.steps());
  dispatch_dtype(args.args.dtype, [&](auto element) {
    parallel_for(0, args.replays(), grain, [&](int64_t begin, int64_t end) {
      const conv::cpu::DefaultArithmetic arithmetic;
      for (int64_t i = begin; i < end; ++i) {
        replay_chain<decltype(element)>(args, i);
      }
    });
  });
}

}  // namespace highway_ext::faults::cpu
