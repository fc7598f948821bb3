// One checked call of either pass: its tensors as the kernels take them, and the layout of what the
// forward pass saves.
#pragma once

#include <ATen/DeviceGuard.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "rnn/args.h"
#include "rnn/checks.h"
#include "rnn/executor.h"
#include "rnn/staging.h"

namespace highway_ext::rnn {

// A direction's tensors. The last three may be undefined.
struct Parameters {
  at::Tensor weight_ih, weight_hh, bias_ih, bias_hh, weight_hr;
};

// The bytes that the forward pass saves for each token. The fake kernel asks for these too.
struct SavedBytes {
  // `dtype` is that of the results. `dropped` counts the layers whose output has dropout.
  SavedBytes(const CellShape& cell, at::ScalarType dtype, bool on_cpu, int64_t hidden,
             int64_t proj_size, int64_t ways, int64_t layers, int64_t dropped);

  int64_t gates, cells, masked_h;  // of one direction; the last is zero without a proj_size
  int64_t output;                  // of one layer
  int64_t total;
};

class Call {
 public:
  explicit Call(const Stack& stack);

  // Returns the tensor in a dtype that the staging jobs read, which it mostly has already.
  at::Tensor readable(const OptionalTensor& tensor) const;
  // Returns a new tensor of the dtype that the pass computes in.
  at::Tensor empty(at::IntArrayRef shape) const;
  // Returns a new state, or its gradient, of `size` units. If there are no steps, it is `given`.
  at::Tensor new_state(const OptionalTensor& given, int64_t size) const;

  Layer layer_of(int64_t direction) const;
  Workload workload(bool backward) const;
  // Returns the job that applies a layer's dropout to a chunk of two whole matrices.
  Dropout dropout_of(int64_t layer, const Chunk& chunk, const Matrix& from, const Matrix& to) const;

  // The parts of `saved`, each a matrix with a row for each token.
  Matrix saved_gates(const at::Tensor& saved, int64_t direction) const;
  Matrix saved_cells(const at::Tensor& saved, int64_t direction) const;
  // With a proj_size it is a part of its own, and otherwise the last block of the gates.
  Matrix saved_masked_h(const at::Tensor& saved, int64_t direction) const;
  // What a layer other than the last gives the next, padded to kFeatureAlignment.
  Matrix saved_output(const at::Tensor& saved, int64_t layer) const;
  // A layer's output before its dropout. There is one only if `saves_undropped`.
  Matrix saved_undropped(const at::Tensor& saved, int64_t layer) const;
  bool saves_undropped(int64_t layer) const;

  const Stack& stack;
  const Sizes sizes;
  const at::TensorOptions options;  // with the dtype that the pass computes in
  const Dtype dtype;
  const SavedBytes saved_bytes;
  at::Tensor input;
  c10::SmallVector<Parameters, 4> parameters;

 private:
  Matrix saved_part(const at::Tensor& saved, int64_t offset, int64_t columns, Dtype type) const;

  const c10::DeviceGuard device_guard_;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
  const at::AutoDispatchBelowADInplaceOrView untracked_views_;
  at::Tensor lengths_, starts_, resets_, masks_;  // contiguous, or undefined
};

}  // namespace highway_ext::rnn
