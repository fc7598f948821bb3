// The convolution on the CPU. A thread takes a tile of output pixels and channels. For one chunk of
// steps after another, it gathers the inputs that the tile multiplies, and advances every chain.
// Vectors run across pixels, so each lane is one chain in the order of args.h.
#include <atomic>
#include <memory>

#include "common/cpu/choice.h"
#include "common/cpu/runtime.h"
#include "conv/args.h"
#include "conv/cpu/arithmetic.h"
#include "conv/cpu/worker.h"

namespace highway_ext::conv::cpu {
namespace {

// Fewer multiply-adds than this are not worth waking a thread for.
constexpr double kStepsForAThread = 1 << 17;

template <typename Target, typename T>
void run_tasks(const ConvolveArgs& args) {
  using Thread = Worker<Target, T>;
  const Images& output = args.output;
  const double steps =
      1.0 * output.batch * output.channels * output.height * output.width * args.steps();
  const int threads = threads_worth(steps / kStepsForAThread);
  const Tiling tiling(args, kTilePixels<typename Thread::Sum>, Thread::kPixelUnit, threads);
  std::atomic<int64_t> next{0};
  parallel_for(0, threads, 1, [&](int64_t /*begin*/, int64_t /*end*/) {
    const DefaultArithmetic arithmetic;
    const auto worker = std::make_unique<Thread>(args);
    for (int64_t index = next++; index < tiling.tasks(); index = next++) {
      worker->run(tiling.task(index));
    }
  });
}

}  // namespace

void convolve(const ConvolveArgs& args) {
  with_instruction_set(instruction_set(), [&](auto target) {
    dispatch_dtype(args.dtype,
                   [&](auto element) { run_tasks<decltype(target), decltype(element)>(args); });
  });
}

}  // namespace highway_ext::conv::cpu
