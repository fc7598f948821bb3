// A *plain* call is one that nn.LSTM or nn.GRU could take. It goes to our kernels only where they
// are the faster, and mean just what PyTorch means. docs/reference/rnn.md lists the rules.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "rnn/stack.h"

namespace highway_ext::rnn {

// What decides a plain call's speed.
struct Work {
  bool is_gru;
  int64_t hidden;
  int64_t batch;
  int64_t steps;
  at::ScalarType dtype;  // under autocast, autocast's
  bool trains;
  bool is_ragged;
  bool has_projection;
};

bool is_faster_on_gpu(const Work& work, bool tf32);
bool is_faster_on_cpu(const Work& work);

// Makes every size count as faster, for tests. The setting is process-wide.
void prefer_kernels(bool always);

// The attributes of a layer.
struct PlainLayer {
  bool is_gru;
  int64_t features;
  int64_t hidden;
  int64_t proj_size;  // The CPU kernels take only zero.
  int64_t layers;
  bool bidirectional;
  bool bias;
  bool batch_first;
  double dropout;  // zero outside training
  bool training;
};

class PlainCall {
 public:
  // With `batch_sizes`, the input is a PackedSequence's data.
  PlainCall(const PlainLayer& layer, const at::Tensor& input, const OptionalTensor& batch_sizes);

  // Returns whether the input is a dense float tensor with tokens, on a device that has kernels.
  bool is_supported() const { return steps_ > 0; }
  bool is_faster() const;

  // Returns whether nothing is amiss. If it is, PyTorch is to run or refuse the call, so that the
  // errors are those that the caller knows. `state` is empty, or has the parts of hx.
  bool is_ordinary(at::TensorList weights, at::TensorList state) const;

  // Runs an ordinary call that is not packed. Returns nothing if the kernels cannot.
  std::optional<Results> run(std::vector<at::Tensor> weights, at::TensorList state,
                             const OptionalTensor& resets) const;

  // Runs an ordinary call on PyTorch's operator, just as its modules do but without their Python,
  // which saves a short call more than the choice has cost it. Packed rows stay in sorted order.
  Results run_on_torch(at::TensorList weights, std::vector<at::Tensor> state) const;

 private:
  int64_t directions() const { return layer_.layers * (layer_.bidirectional ? 2 : 1); }
  at::DimVector shape_of_state(size_t part) const;
  at::ScalarType computed_dtype(const at::Tensor& tensor) const;

  const PlainLayer layer_;
  const at::Tensor& input_;
  const OptionalTensor batch_sizes_;
  int64_t steps_ = 0;  // It stays zero for an input that the kernels do not take.
  int64_t batch_ = 1;
  std::optional<at::ScalarType> autocast_;
};

// Returns autocast's dtype for the tensor's device, if autocast is on there.
std::optional<at::ScalarType> autocast_dtype(const at::Tensor& tensor);

}  // namespace highway_ext::rnn
