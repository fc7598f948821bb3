// The buffers in global memory through which blocks exchange data, by way of L2. A kernel that uses
// them is launched cooperatively, so every block that is waited for is resident.
#pragma once

#include "rnn/cuda/launchers.h"
#include "rnn/cuda/tile.cuh"

namespace highway_ext::rnn::cuda {

// A replica's slots for one kind of data. Each slot has two buffers, for alternate steps. No block
// gets two steps ahead of another, so a buffer is always free by the time it is written again.
// Unless its data carries stamps, a buffer has a counter of the senders that have arrived.
class Exchange {
 public:
  __device__ static Exchange for_operands(const Plan& plan, const Workspace& workspace) {
    return {plan, plan.operand_exchange, workspace.counters, workspace.exchange};
  }

  __device__ static Exchange for_partials(const Plan& plan, const Workspace& workspace) {
    const size_t earlier = 2 * plan.replicas * plan.tiles * plan.operand_exchange.count;
    return {plan, plan.partial_exchange, workspace.counters + earlier * kCounterBytes,
            workspace.exchange + earlier * plan.operand_exchange.bytes};
  }

  __device__ int buffer_of(int tile, int slot, int steps_done) const {
    return ((blockIdx.y * plan_.tiles + tile) * exchange_.count + slot) * 2 + (steps_done & 1);
  }

  __device__ std::byte* contents(int buffer) const { return contents_ + buffer * exchange_.bytes; }

  // The whole warp calls this once the block's share is written. Each lane for which `sending` is
  // true counts as one sender to its buffer.
  __device__ void signal(int buffer, bool sending) const {
    __syncwarp();
    if (sending) ptx::red_release_add_one(counter(buffer));
  }

  __device__ void wait_for_senders(int buffer, int steps_done) const {
    const uint32_t full = static_cast<uint32_t>(steps_done / 2 + 1) * exchange_.senders;
    while (ptx::ld_acquire(counter(buffer)) != full) {
    }
  }

  // The whole warp waits for all senders, and then copies the buffer into shared memory.
  __device__ void receive(int buffer, int steps_done, std::byte* shared) const {
    wait_for_senders(buffer, steps_done);
    const uint4* from = reinterpret_cast<const uint4*>(contents(buffer));
#pragma unroll 4
    for (int i = lane_index(); i < exchange_.bytes / 16; i += kWarpSize) {
      ptx::cp_async(reinterpret_cast<uint4*>(shared) + i, from + i);
    }
    ptx::cp_async_wait_all();
    __syncwarp();
  }

 private:
  __device__ Exchange(const Plan& plan, const ExchangePlan& exchange, std::byte* counters,
                      std::byte* contents)
      : plan_(plan), exchange_(exchange), counters_(counters), contents_(contents) {}

  __device__ uint32_t* counter(int buffer) const {
    return reinterpret_cast<uint32_t*>(counters_ + buffer * kCounterBytes);
  }

  const Plan& plan_;
  const ExchangePlan& exchange_;
  std::byte* counters_;
  std::byte* contents_;
};

}  // namespace highway_ext::rnn::cuda
