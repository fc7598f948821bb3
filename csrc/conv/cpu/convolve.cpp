// The convolution on the CPU. A thread takes a tile of output pixels and channels. For one chunk of
// steps after another, it gathers the inputs that the tile multiplies, and advances every chain.
// Vectors run across pixels, so each lane is one chain in the order of args.h.
#include "conv/cpu/convolve.h"

#include <ATen/Parallel.h>
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <atomic>
#include <cfenv>
#include <memory>

#include "common/cpu/choice.h"
#include "conv/cpu/worker.h"

namespace highway_ext::conv::cpu {
namespace {

// Fewer multiply-adds than this are not worth waking a thread for.
constexpr double kStepsForAThread = 1 << 17;

InstructionSetChoice choice;

// torch.set_flush_denormal would change the bits, and on some threads only.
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

template <typename Target, typename T>
void run_tasks(const Args& args) {
  using Thread = Worker<Target, T>;
  const Images& output = args.output;
  const double steps =
      1.0 * output.batch * output.channels * output.height * output.width * args.steps();
  const auto threads =
      static_cast<int>(std::clamp<double>(steps / kStepsForAThread, 1, at::get_num_threads()));
  const Tiling tiling(args, kTilePixels<typename Thread::Sum>, Thread::kPixelUnit, threads);
  std::atomic<int64_t> next{0};
  at::parallel_for(0, threads, 1, [&](int64_t /*begin*/, int64_t /*end*/) {
    const DefaultArithmetic arithmetic;
    const auto worker = std::make_unique<Thread>(args);
    for (int64_t index = next++; index < tiling.tasks(); index = next++) {
      worker->run(tiling.task(index));
    }
  });
}

template <typename Target>
void convolve_with(const Args& args) {
  switch (args.dtype) {
    case Dtype::kFloat16:
      return run_tasks<Target, c10::Half>(args);
    case Dtype::kBFloat16:
      return run_tasks<Target, c10::BFloat16>(args);
    case Dtype::kFloat32:
      return run_tasks<Target, float>(args);
    case Dtype::kFloat64:
      return run_tasks<Target, double>(args);
  }
}

}  // namespace

void convolve(const Args& args) {
  choice.visit([&](auto target) { convolve_with<decltype(target)>(args); });
}

bool force_instruction_set(const char* name) { return choice.force(name); }

}  // namespace highway_ext::conv::cpu
