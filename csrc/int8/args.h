// The arguments of the int8 kernels, on either device. Every value here has been checked, except
// for those in a GPU's memory, which the GPU's `prepare` asserts.
//
// A convolution has two stages. `prepare` packs the weights, bias, scales and zero points into one
// *prepared block* of bytes, in the layout that the device's kernels want. `convolve` applies that
// block to an input.
#pragma once

#include <memory>

#include "common/images.h"
#include "common/kernel.h"
#include "int8/activations.h"

namespace highway_ext::int8 {

enum class Element : uint8_t { kInt8, kUInt8, kInt32, kFloat16, kBFloat16, kFloat32 };

HIGHWAY_INLINE constexpr bool is_byte(Element type) { return type <= Element::kUInt8; }
HIGHWAY_INLINE constexpr bool is_float(Element type) { return type >= Element::kFloat16; }

HIGHWAY_INLINE constexpr int size_of(Element type) {
  return is_byte(type) ? 1 : type == Element::kInt32 || type == Element::kFloat32 ? 4 : 2;
}

// The range of an 8-bit type.
HIGHWAY_INLINE constexpr int lowest(Element type) { return type == Element::kInt8 ? -128 : 0; }
HIGHWAY_INLINE constexpr int highest(Element type) { return lowest(type) + 255; }

struct TypedImages : Images {
  Element type;
  // So many elements past each pixel's last channel may be read, and in an output overwritten. That
  // lets a kernel work in whole vectors.
  int spare = 0;
};

// Returns the distance between the pixels of an 8-bit tensor that goes from layer to layer.
constexpr int64_t padded_channels(int64_t channels) {
  return channels <= 2 ? channels : round_up(channels, channels <= 4 ? 4 : 16);
}

// The layout of a prepared block depends on nothing but these fields.
struct Filter {
  int outputs;  // channels, of all groups together
  int inputs;   // channels, of one group
  int groups;
  Pair size, stride, dilation;
  // Whether weight - zero point is known to fit int8: the zero point is on the host, and is 0 for
  // int8 weights or 128 for uint8 ones.
  bool symmetric;
  bool may_reach_255 = false;  // whether weight - zero point may, as far as the host knows
  bool curved = false;         // as Quantization says

  HIGHWAY_INLINE int taps() const { return size.y * size.x; }
  // Returns the size of the input window that one output's taps span.
  HIGHWAY_INLINE Pair span() const {
    return {(size.y - 1) * dilation.y + 1, (size.x - 1) * dilation.x + 1};
  }
};

// A value that is passed from the host, or one or more values in the working device's memory.
template <typename T>
struct Parameter {
  T value;
  const T* values;  // null when `value` holds
  int64_t stride;   // from one output channel to the next: 0 when they share a value

  HIGHWAY_INLINE T at(int channel = 0) const { return values ? values[channel * stride] : value; }
};

// Like Parameter, but the values in memory may have any integer type. Converting them to int32
// first could hide a bad value.
struct ZeroPoints {
  int32_t value;
  const void* values;
  int64_t stride;
  uint8_t bytes;
  bool is_signed;

  HIGHWAY_INLINE int64_t unchecked(int channel) const {
    if (!values) return value;
    if (bytes == 1) return is_signed ? read<int8_t>(channel) : read<uint8_t>(channel);
    if (bytes == 2) return is_signed ? read<int16_t>(channel) : read<uint16_t>(channel);
    if (bytes == 4) return is_signed ? read<int32_t>(channel) : read<uint32_t>(channel);
    const int64_t wide = read<int64_t>(channel);
    return is_signed || wide >= 0 ? wide : INT64_MAX;
  }
  HIGHWAY_INLINE int32_t at(int channel = 0) const {
    return static_cast<int32_t>(unchecked(channel));
  }

  template <typename T>
  HIGHWAY_INLINE int64_t read(int channel) const {
    return static_cast<const T*>(values)[channel * stride];
  }
};

// A scale that is absent is 1, and a zero point 0. Only the weight's, the slope and the gain may
// differ by channel.
struct Quantization {
  Element input_type, weight_type, output_type, residual_type;
  Activation activation;
  Parameter<float> input_scale, weight_scale, output_scale, residual_scale;
  ZeroPoints input_zero_point, weight_zero_point, output_zero_point, residual_zero_point;
  Parameter<float> negative_slope;
  Parameter<float> curve_gain;  // multiplies a curve's result
  bool residual_last;           // whether the residual is added after the activation

  // Whether the activation is applied as a curve, to real values, and not as the output's bounds.
  HIGHWAY_INLINE bool curved() const { return activation > Activation::kRelu6 || residual_last; }
};

// These return the size of a prepared block. A GPU's block suits every card, so neither needs one.
namespace cpu {
int64_t prepared_bytes(const Filter& filter);
}
namespace cuda {
int64_t prepared_bytes(const Filter& filter);
}

struct PrepareArgs {
  Filter filter;
  TypedImages weight;  // [outputs, inputs, size.y, size.x]
  Parameter<int32_t> bias;
  int32_t safe_bias;  // no bias up to this magnitude can make a sum overflow int32
  Quantization quantization;
  std::byte* prepared;  // as many bytes as the device asks for, on a 16-byte boundary
};
HIGHWAY_DECLARE_KERNEL(prepare, PrepareArgs);

// No tensor is empty. The types are those that the block was prepared for.
struct ConvolveArgs {
  Filter filter;
  const std::byte* prepared;
  Pair padding;          // above and to the left; the output's size implies the rest
  TypedImages input;     // int8 or uint8
  TypedImages output;    // contiguous or channels-last
  TypedImages residual;  // shaped like the output; 8-bit or float; never with an int32 output
  // For float outputs alone, and null when absent:
  const float* gain;   // [1], multiplies every multiplier: an input scale that is found per call
  const float* shift;  // [outputs], a bias in the output's units
  // Whether a sum that does not fit an int32 output is an error. Only a bias can cause that. On a
  // GPU, the error is recorded in the prepared block.
  bool checks_sums;
  // Whether a GPU times its kernels on a new shape, as torch.backends.cudnn.benchmark asks.
  bool benchmarks;
};
HIGHWAY_DECLARE_KERNEL(convolve, ConvolveArgs);

namespace cuda {
struct KeptPlan;
// For calls that differ in nothing but their addresses, which are all aligned alike. It keeps the
// plan and the tensor map in `kept`. The output is not int32.
void convolve(const ConvolveArgs& args, const CudaContext& context,
              std::shared_ptr<KeptPlan>& kept);
}  // namespace cuda

}  // namespace highway_ext::int8
