// Checks the convolution's tensors and geometry, and describes them to the kernels.
#pragma once

#include <ATen/core/Tensor.h>

#include "common/checks.h"
#include "common/tensors.h"
#include "int8/args.h"
#include "int8/ops.h"

namespace highway_ext::int8 {

// The padding and the output's shape, for a filter on a given input.
struct Placement {
  Pair padding;
  at::DimVector output_shape;  // with a batch dimension only if the input has one
};

class Checks {
 public:
  // `anchor` is the tensor whose device does the work.
  Checks(const char* caller, const char* anchor_name, const at::Tensor& anchor);
  Checks(const char* caller, const char* anchor_name, at::Device device)
      : caller_(caller), anchor_name_(anchor_name), device_(device) {}

  const char* caller() const { return caller_; }
  at::Device device() const { return device_; }

  void same_device(const char* name, const at::Tensor& tensor) const;
  // Checks that the tensor is on the anchor's device, and has this dtype and shape.
  void exactly(const char* name, const at::Tensor& tensor, at::ScalarType dtype,
               at::IntArrayRef shape) const;

  // `what` is the dtype's name in an error message.
  Element byte_type(const char* what, at::ScalarType dtype) const;
  Element byte_or_float_type(const char* what, at::ScalarType dtype) const;

  Pair pair(const char* name, at::IntArrayRef values, int least) const;

  // `symmetric` is left false.
  Filter filter(at::IntArrayRef weight_shape, const Window& window) const;
  // Checks that the filter's products cannot overflow int32, and returns the room that they leave
  // for a bias. The distances are the largest that an input and a weight can be from their zero
  // points.
  int32_t depth(const Filter& filter, int input_distance, int weight_distance) const;
  Placement placement(const at::Tensor& input, const Filter& filter, Padding padding) const;
  TypedImages residual(const OptionalTensor& residual, at::IntArrayRef output_shape) const;
  void prepared(const at::Tensor& prepared, int64_t bytes) const;

 private:
  const char* caller_;
  const char* anchor_name_;
  at::Device device_;
};

// The tensor must have been checked, and have three or four dimensions.
TypedImages typed_images_of(const at::Tensor& tensor, Element type);

}  // namespace highway_ext::int8
