// Checks of the arguments of the layers between convolutions.
#pragma once

#include <ATen/core/Tensor.h>

#include "int8/checks.h"
#include "int8/layers/args.h"

namespace highway_ext::int8::layers {

// Each check returns the value as the kernels take it, or throws an error that names the caller.
class LayerChecks : public Checks {
 public:
  using Checks::Checks;

  void images(const char* name, const at::Tensor& tensor) const {
    same_device(name, tensor);
    TORCH_CHECK_VALUE(tensor.dim() == 4, caller(), ": ", name, " has shape ", tensor.sizes(),
                      ", but [batch, channels, height, width] is expected");
    shape(name, tensor.sizes());
  }

  Element byte_images(const char* name, const at::Tensor& tensor) const {
    images(name, tensor);
    const at::ScalarType dtype = tensor.scalar_type();
    const bool is_right = dtype == at::kChar || dtype == at::kByte;  // Then no message is built.
    return byte_type(is_right ? name : c10::str(name, "'s dtype").c_str(), dtype);
  }

  Element float_type(const char* what, at::ScalarType dtype) const {
    TORCH_CHECK_TYPE(dtype == at::kHalf || dtype == at::kBFloat16 || dtype == at::kFloat, caller(),
                     ": ", what, " is ", name_of(dtype),
                     ", but float16, bfloat16 or float32 is expected");
    return byte_or_float_type(what, dtype);
  }

  void shape(const char* name, at::IntArrayRef sizes) const {
    TORCH_CHECK_VALUE(product_of(padded_channels(std::min(sizes[1], kMaxElements + 1)), sizes[2],
                                 sizes[3]) <= kMaxElements,
                      caller(), ": ", name, " has shape ", sizes, ", but at most ", kMaxElements,
                      " elements an image are expected, with its channels padded");
  }

  void has_pixels(const at::Tensor& x) const {
    TORCH_CHECK_VALUE(x.size(2) > 0 && x.size(3) > 0, caller(), ": x has shape ", x.sizes(),
                      ", but at least one pixel is expected");
  }

  float scale(const char* name, double value) const {
    TORCH_CHECK_VALUE(value <= FLT_MAX && value > 0 && static_cast<float>(value) > 0, caller(),
                      ": ", name, " is ", value, ", but a positive, finite float32 is expected");
    return static_cast<float>(value);
  }

  int within(const char* name, int64_t value, int64_t low, int64_t high) const {
    return checked_within(caller(), name, value, low, high);
  }

  int zero_point(const char* name, int64_t value, Element type) const {
    return is_byte(type) ? within(name, value, lowest(type), highest(type))
                         : within(name, value, 0, 0);
  }

  Window window(at::IntArrayRef size, at::IntArrayRef stride, at::IntArrayRef padding,
                at::IntArrayRef dilation) const {
    const Window window{pair("kernel_size", size, 1), pair("stride", stride, 1),
                        pair("padding", padding, 0), pair("dilation", dilation, 1)};
    TORCH_CHECK_VALUE(padding[0] <= size[0] / 2 && padding[1] <= size[1] / 2, caller(),
                      ": padding is ", padding, ", but at most half of kernel_size ", size,
                      " is expected");
    return window;
  }

  void averaged(int64_t pixels) const { within("a window's size", pixels, 1, kMaxWindow); }
};

}  // namespace highway_ext::int8::layers
