// The streams on which a pass does independent work at once. Lane 0 is the current stream.
#pragma once

#include <ATen/cuda/CUDAEvent.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/SmallVector.h>

#include "rnn/wavefront.h"

namespace highway_ext::rnn::on_gpu {

// Its functions mean what those of an Executor do.
class Lanes {
 public:
  Lanes() = default;
  Lanes(const Lanes&) = delete;
  Lanes& operator=(const Lanes&) = delete;
  // After an error, the pass's memory must still not be reused before every lane is done.
  ~Lanes();

  bool is_forked() const { return streams_.size() > 1; }
  cudaStream_t stream() const { return streams_[lane_]; }

  void fork(int count);
  void enter(int lane) { lane_ = lane; }
  void follow() { wait(lane_, lane_ - 1); }
  void join();

 private:
  void wait(size_t waiting, size_t awaited);

  c10::SmallVector<c10::cuda::CUDAStream, kMostLanes> streams_{c10::cuda::getCurrentCUDAStream()};
  int lane_ = 0;
  at::cuda::CUDAEvent event_;
};

}  // namespace highway_ext::rnn::on_gpu
