// The arguments of the kernels for the layers between convolutions. Every value has been checked.
//
// No tensor is empty or spans more than kMaxElements. Unless a comment says otherwise, an input is
// 8-bit, and a tensor is channels-last with evenly spaced pixels: it may be some of the channels of
// a wider one.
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
  std::byte* found;  // A bool for each image, which is set if that holds NaN. It may be null.
};

struct ClearArgs {
  std::byte* data;
  uint32_t bytes;
};

// Fills each row that is marked with NaN. A row is `row_elements` adjacent floats.
struct RestoreNanArgs {
  std::byte* data;
  Element type;
  const std::byte* found;  // [rows]
  uint32_t rows;
  int64_t row_elements;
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

// Each has a float for every channel. The last two may be null, and without a norm all are.
struct BatchNorm {
  const std::byte *mean, *variance, *weight, *bias;
  Element type;
  float epsilon;
};

struct Piece {
  TypedImages images;
  int first;  // among the joined channels
  int zero_point;
  float multiplier;
};

inline constexpr int kMaxPieces = 32;

// Puts the pieces' channels side by side, and does to each value whichever of these apply: a gate,
// a batch norm, a residual, the activation. That makes it every pointwise layer.
struct JoinArgs {
  Piece pieces[kMaxPieces];
  int count;
  TypedImages gate;  // float, [batch, channels, 1, 1] in any layout, or absent
  BatchNorm norm;
  TypedImages residual;  // 8-bit, or absent
  TypedImages output;    // 8-bit or float
  int groups;            // of a channel shuffle, or 1
  Constants constants;
  float unit;         // the real value of one unit of what the activation is applied to
  float slope, gain;  // a curve's

  // Whether the piece's bytes are merely copied.
  bool copies(const Piece& piece) const {
    return gate.data == nullptr && norm.mean == nullptr && residual.data == nullptr &&
           groups == 1 && constants.curve == Activation::kNone &&
           constants.high - constants.low == 255 && piece.images.type == output.type &&
           piece.multiplier == 1 && piece.zero_point == constants.output_zero_point;
  }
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

// Output row y lies at (y + offset) * row_step - offset in the input, and columns likewise.
struct BilinearArgs {
  TypedImages input, output;
  float row_step, column_step, offset;
};

// Spreads each input pixel over a block of `phases` pixels, which take its channels in turn, and
// then pads or crops.
struct RearrangeArgs {
  TypedImages input, output;
  Pair phases, padding;
  int fill;
};

// Normalises each pixel over its channels, which are a multiple of kNormRun. The floats are all of
// one type and aligned to 16 bytes. The weight and the bias may be null.
inline constexpr int kNormRun = 8;

struct LayerNormArgs {
  TypedImages input, output;
  const std::byte *weight, *bias;
  float epsilon, multiplier;  // from real values to the output's units
  Constants constants;
};

using Layer =
    std::variant<QuantizeArgs, LayerNormArgs, ClearArgs, RestoreNanArgs, DequantizeArgs, JoinArgs,
                 MaxPoolArgs, AveragePoolArgs, UpsampleArgs, BilinearArgs, RearrangeArgs>;
HIGHWAY_DECLARE_KERNEL(run, Layer);

}  // namespace highway_ext::int8::layers
