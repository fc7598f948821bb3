// The arguments of the kernels for the layers between convolutions. Every value has been checked.
//
// No tensor is empty or has more than kMaxElements. Unless a comment says otherwise, a tensor is
// channels-last with no gaps, and an input is 8-bit.
#pragma once

#include <variant>

#include "common/kernel.h"
#include "int8/arithmetic.h"

namespace highway_ext::int8::layers {

// Kernels number elements in 32 bits. A larger batch goes to them in parts.
inline constexpr int64_t kMaxElements = INT32_MAX;
// The most pixels whose sum is sure to fit int32.
inline constexpr int64_t kMaxWindow = 1 << 23;

struct QuantizeArgs {
  TypedImages input;  // float, in any layout
  TypedImages output;
  Parameter<float> scale;
  int zero_point;
};

// How an 8-bit input is brought to the output's units.
struct Rescaling {
  float multiplier;
  Constants constants;
};

struct DequantizeArgs {
  TypedImages input;
  TypedImages output;  // float, and contiguous
  Rescaling rescaling;
};

struct RequantizeArgs {
  TypedImages input;
  TypedImages residual;  // 8-bit, or absent
  TypedImages output;    // 8-bit or float; it may be some of the channels of a wider tensor
  Rescaling rescaling;
};

struct Window {
  Pair size, stride, padding, dilation;
};

struct MaxPoolArgs {
  TypedImages input, output;
  Window window;
};

struct AveragePoolArgs {
  TypedImages input;
  TypedImages output;  // 8-bit or float
  bool adaptive;       // if so, the two tensors' sizes imply the windows
  Window window;
  bool counts_padding;
  int divisor;  // 0 to divide by the window's size
  Rescaling rescaling;
};

// Output row y is input row floor((y + offset) * row_step), and columns likewise.
struct UpsampleArgs {
  TypedImages input, output;
  float row_step, column_step, offset;
};

using Layer = std::variant<QuantizeArgs, DequantizeArgs, RequantizeArgs, MaxPoolArgs,
                           AveragePoolArgs, UpsampleArgs>;
HIGHWAY_DECLARE_KERNEL(run, Layer);

}  // namespace highway_ext::int8::layers
