// Chooses the path for a call on the current card, and lets tests force one and ask which ran.
#pragma once

#include <optional>

#include "rnn/cuda/plan.h"

namespace highway_ext::rnn {

// Whether float32 may use TF32: PyTorch's setting for cuDNN's RNNs.
bool allows_tf32();

// Throws if a path is forced and the layer cannot take it.
cuda::Plan choose_plan(cuda::Pass pass, const Layer& layer);

// These are process-wide, since autograd runs the backward pass on a thread of its own.
// With `one_team`, a small batch gets the tiles and rounds that it takes a large one to reach.
void force_path(std::optional<cuda::Path> path, bool one_team);
std::optional<cuda::Path> last_path(cuda::Pass pass);

}  // namespace highway_ext::rnn
