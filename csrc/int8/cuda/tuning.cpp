// A small layer runs sooner than the host launches it. So all the candidates go into one CUDA
// graph, with events between them.
#include "int8/cuda/tuning.h"

#include <algorithm>
#include <cmath>
#include <mutex>

#include "common/cuda/launch.cuh"

namespace highway_ext::int8::cuda {
namespace {

constexpr int kRepeats = 4, kRounds = 2;
// The rule's choice stands unless another takes less than this share of its time.
constexpr float kClearlyQuicker = 0.98F;

// A program whose batch keeps changing would spend more on timing than it could gain.
constexpr size_t kMostTimedBatches = 8;

using Shape = std::array<int64_t, 24>;  // without the batch
using Timings = std::map<int, float>;

std::mutex mutex;
std::map<Shape, std::map<int64_t, Timings>> timed;  // by the batch

void check(cudaError_t status) { check_cuda(status, "timing a layer's kernels"); }

Shape shape_of(const ConvolveArgs& args, const Layout& layout, const Context& context) {
  int card = 0;
  check(cudaGetDevice(&card));
  const Filter& filter = args.filter;
  const TypedImages &input = args.input, &output = args.output;
  const auto number = [](auto value) { return static_cast<int64_t>(value); };
  return {card,
          number(context.generation),
          context.device.multiprocessors,
          filter.outputs,
          filter.inputs,
          filter.groups,
          filter.size.y,
          filter.size.x,
          filter.stride.y,
          filter.stride.x,
          filter.dilation.y,
          filter.dilation.x,
          args.padding.y,
          args.padding.x,
          input.height,
          input.width,
          output.height,
          output.width,
          number(output.type),
          number(output.channel_stride == 1),
          number(is_packed(args, layout, kVectorBytes)),
          args.residual.data ? size_of(args.residual.type) : 0,
          number(filter.symmetric),
          number(filter.curved)};
}

// Owns a CUDA handle, which `create` writes.
template <typename T, typename Create>
auto owned(cudaError_t (*destroy)(T*), Create create) {
  T* handle = nullptr;
  check(create(&handle));
  return std::shared_ptr<T>(handle, destroy);
}

// While it lasts, this thread may wait for the GPU even if another is capturing a graph.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// Returns a graph of what `queue` puts on the stream that it is given.
std::shared_ptr<CUgraphExec_st> captured(const std::function<void(cudaStream_t)>& queue) {
  const auto stream = owned(cudaStreamDestroy, [](cudaStream_t* handle) {
    return cudaStreamCreateWithFlags(handle, cudaStreamNonBlocking);
  });
  const auto end = [&] {
    return owned(cudaGraphDestroy,
                 [&](cudaGraph_t* handle) { return cudaStreamEndCapture(stream.get(), handle); });
  };
  check(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeRelaxed));
  try {
    queue(stream.get());
  } catch (...) {
    end();
    throw;
  }
  const auto graph = end();
  return owned(cudaGraphExecDestroy, [&](cudaGraphExec_t* handle) {
    return cudaGraphInstantiateWithFlags(handle, graph.get(), 0);
  });
}

Timings time_each(const std::vector<Candidate>& candidates, const Context& context,
                  const LaunchCandidate& launch) {
  const RelaxedCapture relaxed;
  std::vector<std::shared_ptr<CUevent_st>> events;
  const auto graph = captured([&](cudaStream_t stream) {
    Context own = context;
    own.stream = stream;
    const auto mark = [&] {
      events.push_back(
          owned(cudaEventDestroy, [](cudaEvent_t* handle) { return cudaEventCreate(handle); }));
      check(cudaEventRecordWithFlags(events.back().get(), stream, cudaEventRecordExternal));
    };
    for (const Candidate& candidate : candidates) {
      launch(candidate, own);  // It brings the kernel's code into the caches.
      mark();
      for (int repeat = 0; repeat < kRepeats; ++repeat) launch(candidate, own);
      mark();
    }
  });
  Timings timings;
  for (int round = 0; round < kRounds; ++round) {
    check(cudaGraphLaunch(graph.get(), context.stream));
    check(cudaStreamSynchronize(context.stream));
    for (size_t i = 0; i < candidates.size(); ++i) {
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, events[2 * i].get(), events[2 * i + 1].get()));
      float& least = timings.try_emplace(candidates[i].tile, INFINITY).first->second;
      least = std::min(least, 1000 * milliseconds / kRepeats);
    }
  }
  return timings;
}

int quickest(const Timings& timings, int by_rule) {
  const auto [tile, least] =
      *std::min_element(timings.begin(), timings.end(),
                        [](const auto& a, const auto& b) { return a.second < b.second; });
  return least < kClearlyQuicker * timings.at(by_rule) ? tile : by_rule;
}

}  // namespace

std::optional<int> timed_tile(const ConvolveArgs& args, const Layout& layout,
                              const Context& context, const std::vector<Candidate>& candidates,
                              const LaunchCandidate& launch) {
  const int by_rule = candidates.front().tile;
  if (candidates.size() == 1) return by_rule;
  const Shape shape = shape_of(args, layout, context);
  {
    const std::lock_guard lock(mutex);
    const auto& batches = timed[shape];
    const auto found = batches.find(args.input.batch);
    if (found != batches.end()) return quickest(found->second, by_rule);
    if (batches.size() >= kMostTimedBatches) return by_rule;
  }
  cudaStreamCaptureStatus status{};
  check(cudaStreamIsCapturing(context.stream, &status));
  if (status != cudaStreamCaptureStatusNone) return std::nullopt;
  // No lock is held meanwhile, since the stream may be waiting for another thread's work.
  const Timings timings = time_each(candidates, context, launch);
  const std::lock_guard lock(mutex);
  return quickest(timed[shape].try_emplace(args.input.batch, timings).first->second, by_rule);
}

std::vector<std::map<int, float>> take_timings() {
  const std::lock_guard lock(mutex);
  std::vector<Timings> all;
  for (const auto& [shape, batches] : timed) {
    for (const auto& [batch, timings] : batches) all.push_back(timings);
  }
  timed.clear();
  return all;
}

}  // namespace highway_ext::int8::cuda
