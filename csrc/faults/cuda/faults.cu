// A thread strikes one stored value, or runs one chain again. Threads share nothing.
#include "common/cuda/context.h"
#include "common/cuda/launch.cuh"
#include "common/cuda/tier.cuh"
#include "faults/replay.h"

namespace highway_ext::faults::cuda {
namespace {

// Replays are few and long, so small blocks spread them over the card.
constexpr int kThreads = 64;

__device__ int64_t thread_number() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

__global__ void __launch_bounds__(kThreads) highway_strike(const StrikeArgs args) {
  if (thread_number() < args.strikes.count) args.strike(thread_number());
}

template <typename T>
__global__ void __launch_bounds__(kThreads) highway_replay(const HIGHWAY_IN_PLACE ReplayArgs args) {
  if (thread_number() < args.replays()) {
    replay_chain<T>(args, args.chain_of(thread_number()));
  }
}

}  // namespace

void strike(const StrikeArgs& args, const CudaContext& context) {
  Launch(ceil_div(args.strikes.count, kThreads), kThreads, context.stream)
      .run(highway_strike, args);
}

void replay(const ReplayArgs& args, const CudaContext& context) {
  dispatch_dtype(args.args.dtype, [&](auto element) {
    Launch(ceil_div(args.replays(), kThreads), kThreads, context.stream)
        .run(highway_replay<decltype(element)>, args);
  });
}

}  // namespace highway_ext::faults::cuda
