// Allocates the tensors that go from layer to layer.
#pragma once

#include <ATen/ops/empty.h>

#include "int8/args.h"
#include "int8/recorder.h"

namespace highway_ext::int8 {

// Returns a tensor that a recording, if one is under way, knows of.
inline at::Tensor new_tensor(at::IntArrayRef sizes, at::TensorOptions options) {
  at::Tensor tensor = at::empty(sizes, options);
  Recorder::note_new(tensor);
  return tensor;
}

// The pixels of an 8-bit tensor are `padded_channels` apart.
inline at::Tensor new_channels_last(at::IntArrayRef sizes, at::TensorOptions options) {
  const int64_t pitch = options.dtype().itemsize() == 1 ? padded_channels(sizes[1]) : sizes[1];
  at::Tensor tensor = new_tensor({sizes[0], sizes[2], sizes[3], pitch}, options);
  const at::IntArrayRef whole = tensor.strides();
  const std::array strides{whole[0], whole[3], whole[1], whole[2]};
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  return tensor;
}

}  // namespace highway_ext::int8
