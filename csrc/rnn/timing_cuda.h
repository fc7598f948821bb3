// With torch.backends.cudnn.benchmark on, the first pass of each shape times its candidate plans.
#pragma once

#include <c10/util/FunctionRef.h>

#include <vector>

#include "rnn/cuda/plan.h"
#include "rnn/executor.h"

namespace highway_ext::rnn::on_gpu {

// Returns the first candidate, unless PyTorch's settings ask for timing. It then returns the one
// that was quickest for this shape, and waits for the card if it must find that out. `run` does the
// whole pass on the current stream.
cuda::Plan pick_plan(const std::vector<cuda::Plan>& candidates, const Workload& workload,
                     c10::function_ref<void(const cuda::Plan&)> run);

}  // namespace highway_ext::rnn::on_gpu
