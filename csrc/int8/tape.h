// A tape runs a recorded sequence of int8 kernels again, on new inputs of the same form.
//
// It skips the operators' checks and allocations, and keeps each convolution's plan and tensor map.
// The tensors between the kernels share one block of memory, which each run takes from torch's
// allocator and gives back. So a tape holds no activations, and suits any stream and any capture.
#pragma once

#include <memory>
#include <mutex>

#include "int8/recorder.h"

namespace highway_ext::int8 {

class Tape {
 public:
  explicit Tape(Recording recording);

  // The inputs must differ from the recorded ones in nothing but their values and addresses, and
  // be aligned alike. The prepared blocks must still exist. Any thread may call it.
  std::vector<at::Tensor> run(at::TensorList inputs);

  size_t calls() const { return recording_.calls.size(); }

 private:
  void lay_out_memory();

  Recording recording_;
  std::vector<int64_t> offsets_;  // of each inner buffer, in the block
  int64_t bytes_ = 0;
  std::mutex mutex_;  // guards the plans
  std::vector<std::shared_ptr<cuda::KeptPlan>> plans_;
};

}  // namespace highway_ext::int8
