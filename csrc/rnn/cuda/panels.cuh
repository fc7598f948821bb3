// A factor of wgmma as it lies in shared memory, and the ring buffer that brings it there.
#pragma once

#include "common/cuda/tma.cuh"
#include "common/cuda/wgmma.cuh"
#include "rnn/cuda/geometry.h"

namespace highway_ext::rnn::cuda {

// A matrix is stored as panels, each of which has kPanelBytes of every row, swizzled by 16 bytes.
using Panel = ptx::SwizzledMatrix<kPanelBytes>;

__device__ inline uint32_t place_in_panels(uint32_t rows, uint32_t row, uint32_t byte) {
  return (byte / kPanelBytes * rows + row) * kPanelBytes + (byte % kPanelBytes ^ row % 8 * 16);
}

// A position in a ring of stages, through which its producers and consumers advance alike. The
// barrier `full` counts a stage's bytes, and `empty` counts the warps that are done with it.
class Ring {
 public:
  __device__ Ring(std::byte* first, std::byte* barriers, int stages, int stage_bytes)
      : first_(ptx::cvta_to_shared(first)),
        barriers_(reinterpret_cast<ptx::Mbarrier*>(barriers)),
        stages_(stages),
        stage_bytes_(stage_bytes) {}

  // One thread calls this. A stage gets `copies` calls of `fill`.
  __device__ void init(int copies, int consumers) const {
    for (Ring ring = *this; ring.phase() == 0; ring.advance()) {
      ring.full().init(copies);
      ring.empty().init(consumers);
    }
  }

  __device__ ptx::Mbarrier& full() const { return barriers_[2 * stage_]; }
  __device__ ptx::Mbarrier& empty() const { return barriers_[2 * stage_ + 1]; }
  __device__ uint32_t address() const { return first_ + stage_ * stage_bytes_; }
  __device__ int phase() const { return phase_; }

  // Waits until the stage is free, and starts a copy to `offset` in it.
  __device__ void fill(int offset, const void* global, int bytes) const {
    if (phase_ != 0) empty().wait(phase_ - 1);
    full().arrive_expect_tx(bytes);
    ptx::cp_async_bulk(address() + offset, global, bytes, full());
  }

  __device__ void advance() {
    if (++stage_ == stages_) stage_ = 0, ++phase_;
  }

 private:
  uint32_t first_;
  ptx::Mbarrier* barriers_;
  int stages_, stage_bytes_, stage_ = 0, phase_ = 0;
};

}  // namespace highway_ext::rnn::cuda
