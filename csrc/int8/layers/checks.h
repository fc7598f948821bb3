// Checks of the arguments of the layers between convolutions.
#pragma once

#include <ATen/core/Tensor.h>

#include "common/checks.h"
#include "int8/layers/args.h"

namespace highway_ext::int8::layers {

enum class Kind : uint8_t { kByte, kFloat, kEither };

// Each check returns the value as the kernels take it, or throws an error that names the caller.
class Checks {
 public:
  explicit Checks(const char* caller) : caller_(caller) {}

  const char* caller() const { return caller_; }

  Element type(const char* name, at::ScalarType dtype, Kind kind) const {
    if (kind != Kind::kFloat) {
      if (dtype == at::kChar) return Element::kInt8;
      if (dtype == at::kByte) return Element::kUInt8;
    }
    if (kind != Kind::kByte) {
      if (dtype == at::kHalf) return Element::kFloat16;
      if (dtype == at::kBFloat16) return Element::kBFloat16;
      if (dtype == at::kFloat) return Element::kFloat32;
    }
    TORCH_CHECK_TYPE(false, caller_, ": ", name, " is ", c10::getDtypeNames(dtype).first, ", but ",
                     kind == Kind::kByte    ? "int8 or uint8"
                     : kind == Kind::kFloat ? "float16, bfloat16 or float32"
                                            : "int8, uint8, float16, bfloat16 or float32",
                     " is expected");
  }

  Element images(const char* name, const at::Tensor& tensor, Kind kind = Kind::kByte) const {
    check_device(caller_, name, tensor);
    TORCH_CHECK_VALUE(tensor.dim() == 4, caller_, ": ", name, " has shape ", tensor.sizes(),
                      ", but [batch, channels, height, width] is expected");
    shape(name, tensor.sizes());
    return type(name, tensor.scalar_type(), kind);
  }

  void shape(const char* name, at::IntArrayRef sizes) const {
    const double elements = static_cast<double>(sizes[1]) * static_cast<double>(sizes[2]) *
                            static_cast<double>(sizes[3]);
    TORCH_CHECK_VALUE(elements <= kMaxElements, caller_, ": ", name, " has shape ", sizes,
                      ", but at most ", kMaxElements, " elements an image are expected");
  }

  void has_pixels(const at::Tensor& x) const {
    TORCH_CHECK_VALUE(x.size(2) > 0 && x.size(3) > 0, caller_, ": x has shape ", x.sizes(),
                      ", but at least one pixel is expected");
  }

  void beside(const char* name, const at::Tensor& tensor, const char* other_name,
              const at::Tensor& other) const {
    TORCH_CHECK_VALUE(tensor.device() == other.device(), caller_, ": ", name, " is on ",
                      tensor.device(), ", but ", other_name, " is on ", other.device());
  }

  float scale(const char* name, double value) const {
    TORCH_CHECK_VALUE(value <= FLT_MAX && value > 0 && static_cast<float>(value) > 0, caller_, ": ",
                      name, " is ", value, ", but a positive, finite float32 is expected");
    return static_cast<float>(value);
  }

  int within(const char* name, int64_t value, int64_t low, int64_t high) const {
    TORCH_CHECK_VALUE(value >= low && value <= high, caller_, ": ", name, " is ", value,
                      ", but a value from ", low, " to ", high, " is expected");
    return static_cast<int>(value);
  }

  int zero_point(const char* name, int64_t value, Element type) const {
    return is_byte(type) ? within(name, value, lowest(type), highest(type))
                         : within(name, value, 0, 0);
  }

  Pair pair(const char* name, at::IntArrayRef values, int least) const {
    const auto fits = [&](int64_t value) { return value >= least && value <= kMaxExtent; };
    TORCH_CHECK_VALUE(values.size() == 2 && fits(values[0]) && fits(values[1]), caller_, ": ", name,
                      " is ", values, ", but two values from ", least, " to ", kMaxExtent,
                      " are expected");
    return {static_cast<int>(values[0]), static_cast<int>(values[1])};
  }

  Window window(at::IntArrayRef size, at::IntArrayRef stride, at::IntArrayRef padding,
                at::IntArrayRef dilation) const {
    const Window window{pair("kernel_size", size, 1), pair("stride", stride, 1),
                        pair("padding", padding, 0), pair("dilation", dilation, 1)};
    TORCH_CHECK_VALUE(padding[0] <= size[0] / 2 && padding[1] <= size[1] / 2, caller_,
                      ": padding is ", padding, ", but at most half of kernel_size ", size,
                      " is expected");
    return window;
  }

  void averaged(int64_t pixels) const { within("a window's size", pixels, 1, kMaxWindow); }

 private:
  const char* caller_;
};

}  // namespace highway_ext::int8::layers
