// Mailboxes, through which blocks exchange data in L2. A kernel that uses them is launched
// cooperatively: every block that is waited for is resident.
#pragma once

#include "rnn/cuda/launchers.h"
#include "rnn/cuda/tile.cuh"

namespace highway_ext::rnn::cuda {

// A team's mailboxes of one kind. Each has two buffers for alternate beats, and each buffer counts
// its senders. No block gets two beats ahead of another, so a buffer is free when its turn comes.
class Mailboxes {
 public:
  __device__ static Mailboxes for_operands(const Plan& plan, const Workspace& workspace) {
    return {plan, plan.operand_mail, workspace.counters, workspace.mail};
  }

  __device__ static Mailboxes for_partials(const Plan& plan, const Workspace& workspace) {
    const size_t earlier = 2 * plan.teams * plan.tiles * plan.operand_mail.count;
    return {plan, plan.partial_mail, workspace.counters + earlier * kCounterBytes,
            workspace.mail + earlier * plan.operand_mail.bytes};
  }

  __device__ int buffer_of(int tile, int box, int beat) const {
    return ((blockIdx.y * plan_.tiles + tile) * mail_.count + box) * 2 + (beat & 1);
  }

  __device__ std::byte* contents(int buffer) const { return contents_ + buffer * mail_.bytes; }

  // The whole warp calls this once the block's share is written. Each lane that is `sending` counts
  // as one sender to its buffer.
  __device__ void post(int buffer, bool sending) const {
    __syncwarp();
    if (sending) ptx::increment_release(counter(buffer));
  }

  __device__ void wait_for_senders(int buffer, int beat) const {
    const uint32_t full = static_cast<uint32_t>(beat / 2 + 1) * mail_.senders;
    while (ptx::load_acquire(counter(buffer)) != full) {
    }
  }

  // The whole warp waits, and copies the contents into shared memory.
  __device__ void collect(int buffer, int beat, std::byte* shared) const {
    wait_for_senders(buffer, beat);
    const uint4* from = reinterpret_cast<const uint4*>(contents(buffer));
#pragma unroll 4
    for (int i = lane_index(); i < mail_.bytes / 16; i += kWarpSize) {
      ptx::copy_async(reinterpret_cast<uint4*>(shared) + i, from + i);
    }
    ptx::wait_for_copies();
    __syncwarp();
  }

 private:
  __device__ Mailboxes(const Plan& plan, const MailboxPlan& mail, std::byte* counters,
                       std::byte* contents)
      : plan_(plan), mail_(mail), counters_(counters), contents_(contents) {}

  __device__ uint32_t* counter(int buffer) const {
    return reinterpret_cast<uint32_t*>(counters_ + buffer * kCounterBytes);
  }

  const Plan& plan_;
  const MailboxPlan& mail_;
  std::byte* counters_;
  std::byte* contents_;
};

}  // namespace highway_ext::rnn::cuda
