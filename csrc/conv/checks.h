// Checks that a convolution's tensors and options fit each other. Sizes may be symbolic.
#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

namespace highway_ext::conv {

// The options as the caller gave them. A list has one value, or one for each spatial dimension.
struct Options {
  at::IntArrayRef stride;
  at::OptionalIntArrayRef padding;  // absent for "same"
  at::IntArrayRef dilation;
  int64_t groups;
};

// Turns "same" or "valid" into Options::padding, and refuses any other name.
at::OptionalIntArrayRef padding_named(const char* caller, std::string_view name);

// The checked options, with one value for each spatial dimension, and the output's shape.
struct Geometry {
  at::DimVector stride, dilation;
  at::DimVector padding, padding_after;  // "same" may put one more after the input than before it
  int64_t groups;
  bool batched;
  at::SymDimVector output_shape;
};

class Checks {
 public:
  explicit Checks(const char* caller) : caller_(caller) {}

  // Checks that the tensor is dense, and has the other one's device and dtype.
  void alike(const char* name, const at::Tensor& tensor, const char* other_name,
             const at::Tensor& other) const;

  // Checks the shapes of a convolution with one, two or three spatial dimensions.
  Geometry geometry(c10::SymIntArrayRef input_shape, c10::SymIntArrayRef weight_shape,
                    const Options& options) const;

  // Checks all of conv2d's arguments, except for the size limits.
  Geometry conv2d(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                  const Options& options) const;
  // Checks the kernels' size limits. Tracing skips these, since they would bound every dynamic
  // size.
  void limits(const at::Tensor& input, const at::Tensor& weight, const Geometry& geometry) const;

 private:
  at::DimVector spread(const char* name, at::IntArrayRef values, size_t count, int least) const;
  at::DimVector filter(c10::SymIntArrayRef weight_shape, int64_t groups) const;

  const char* caller_;
};

}  // namespace highway_ext::conv
