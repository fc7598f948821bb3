#include "rnn/timing_cuda.h"

#include <ATen/Context.h>
#include <ATen/cuda/CUDAEvent.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>

#include <array>
#include <limits>
#include <map>
#include <mutex>

#include "rnn/executor.h"

namespace highway_ext::rnn::on_gpu {
namespace {

using RunPlan = c10::function_ref<void(const cuda::Plan&)>;
using TimedShape = std::array<int64_t, 12>;

constexpr float kNever = std::numeric_limits<float>::infinity();

bool wants_timing() {
  const at::Context& context = at::globalContext();
  // Plans round differently, and another process's clock could pick another.
  return context.benchmarkCuDNN() && !context.deterministicCuDNN() &&
         !context.deterministicAlgorithms();
}

// Sequences whose lengths are within a factor of two share a plan, since each batch has its own.
int64_t class_of_steps(int steps) {
  int64_t rounded = 1;
  while (rounded < steps) rounded *= 2;
  return steps <= kFewSteps ? steps : rounded;
}

TimedShape timed_shape(const Workload& workload) {
  const Layer& layer = workload.layer;
  return {c10::cuda::current_device(),
          workload.backward ? 1 : 0,
          static_cast<int64_t>(layer.dtype),
          allows_tf32(workload.follows_matmul) ? 1 : 0,
          layer.cell.index,
          layer.features,
          layer.hidden,
          layer.proj_size,
          layer.batch,
          class_of_steps(layer.steps),
          workload.ways,
          workload.overlapping};
}

// Takes the least of a few runs, the first of which may have to load the kernel.
float least_milliseconds(const cuda::Plan& plan, RunPlan run) {
  constexpr int kRuns = 3;
  float least = kNever;
  for (int i = 0; i < kRuns; ++i) {
    at::cuda::CUDAEvent start(cudaEventDefault), end(cudaEventDefault);
    start.record();
    try {
      run(plan);
    } catch (const OutOfResources&) {
      return kNever;
    }
    end.record();
    end.synchronize();
    least = std::min(least, start.elapsed_time(end));
  }
  return least;
}

cuda::Plan quickest_of(const std::vector<cuda::Plan>& candidates, RunPlan run) {
  // A plan must win by more than noise to displace one that the rates rank higher.
  constexpr float kClearWin = 0.98F;
  cuda::Plan best = candidates.front();
  float best_time = kNever;
  for (const cuda::Plan& plan : candidates) {
    const float time = least_milliseconds(plan, run);
    if (time < kClearWin * best_time) best = plan, best_time = time;
  }
  return best;
}

}  // namespace

cuda::Plan pick_plan(const std::vector<cuda::Plan>& candidates, const Workload& workload,
                     RunPlan run) {
  if (candidates.size() == 1 || !wants_timing()) return candidates.front();
  static std::map<TimedShape, cuda::Plan> winners;
  static std::mutex mutex;
  const TimedShape shape = timed_shape(workload);
  {
    const std::scoped_lock lock(mutex);
    if (const auto found = winners.find(shape); found != winners.end()) return found->second;
  }
  if (c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None) {
    return candidates.front();
  }
  const cuda::Plan winner = quickest_of(candidates, run);
  // If two threads have timed one shape, both keep the first one's winner.
  const std::scoped_lock lock(mutex);
  return winners.emplace(shape, winner).first->second;
}

}  // namespace highway_ext::rnn::on_gpu
