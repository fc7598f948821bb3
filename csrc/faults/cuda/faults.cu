// A thread corrupts one stored value, or replays one chain. Threads share nothing. Each launch has
// at least one item to do.
#include "common/cuda/context.h"
#include "common/cuda/launch.cuh"
#include "common/cuda/tier.cuh"
#include "faults/replay.h"

namespace highway_ext::faults::cuda {
namespace {

// Replays are few and long, so small blocks spread them over the card.
constexpr int kThreads = 64;

__device__ int64_t thread_number() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

__global__ void __launch_bounds__(kThreads)
    highway_strike(const HIGHWAY_GRID_CONSTANT CorruptArgs args) {
  if (thread_number() < args.count()) args.corrupt(thread_number());
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    highway_replay(const HIGHWAY_GRID_CONSTANT ReplayArgs args) {
  if (thread_number() < args.replays()) {
    replay_chain<T>(args, thread_number());
  }
}

}  // namespace

void corrupt(const CorruptArgs& args, const CudaContext& context) {
  Launch(ceil_div(args.count(), kThreads), kThreads, context.stream).run(highway_strike, args);
}

void replay(const ReplayArgs& args, const CudaContext& context) {
  dispatch_dtype(args.args.dtype, [&](auto element) {
    Launch(ceil_div(args.replays(), kThreads), kThreads, context.stream)
        .run(highway_replay<decltype(element)>, args);
  });
}

}  // namespace highway_ext::faults::cuda
