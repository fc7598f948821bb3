#include "int8/checks.h"

#include <ATen/EmptyTensor.h>

#include <algorithm>
#include <array>
#include <limits>

namespace highway_ext::int8 {
namespace {

constexpr int kPreparedAlignment = 16;

std::optional<Element> element_of(at::ScalarType dtype) {
  switch (dtype) {
    case at::kChar:
      return Element::kInt8;
    case at::kByte:
      return Element::kUInt8;
    case at::kHalf:
      return Element::kFloat16;
    case at::kBFloat16:
      return Element::kBFloat16;
    case at::kFloat:
      return Element::kFloat32;
    default:
      return std::nullopt;
  }
}

}  // namespace

TypedImages typed_images_of(const at::Tensor& tensor, Element type) {
  TypedImages images{images_of(tensor), type};
  const int64_t wanted = padded_channels(images.channels) - images.channels;
  if (wanted > 0 && is_byte(type) && images.channel_stride == 1) {
    const size_t end = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), 1,
                                                        tensor.storage_offset());
    images.spare = static_cast<int>(std::min<size_t>(wanted, tensor.storage().nbytes() - end));
  }
  return images;
}

Checks::Checks(const char* caller, const char* anchor_name, const at::Tensor& anchor)
    : Checks(caller, anchor_name, anchor.device()) {
  check_device(caller, anchor_name, anchor);
}

void Checks::same_device(const char* name, const at::Tensor& tensor) const {
  check_same_device(caller_, name, tensor.device(), anchor_name_, device_);
}

void Checks::exactly(const char* name, const at::Tensor& tensor, at::ScalarType dtype,
                     at::IntArrayRef shape) const {
  same_device(name, tensor);
  check_dtype(caller_, name, tensor, dtype);
  check_shape(caller_, name, tensor, shape);
}

Element Checks::byte_type(const char* what, at::ScalarType dtype) const {
  TORCH_CHECK_TYPE(dtype == at::kChar || dtype == at::kByte, caller_, ": ", what, " is ",
                   name_of(dtype), ", but torch.int8 or torch.uint8 is expected");
  return dtype == at::kChar ? Element::kInt8 : Element::kUInt8;
}

Element Checks::byte_or_float_type(const char* what, at::ScalarType dtype) const {
  const std::optional<Element> type = element_of(dtype);
  TORCH_CHECK_TYPE(type, caller_, ": ", what, " is ", name_of(dtype),
                   ", but int8, uint8, float16, bfloat16 or float32 is expected");
  return *type;
}

Pair Checks::pair(const char* name, at::IntArrayRef values, int least) const {
  TORCH_CHECK_VALUE(values.size() == 2 && all_within(values, least, kMaxExtent), caller_, ": ",
                    name, " is ", values, ", but two values from ", least, " to ", kMaxExtent,
                    " are expected");
  return pair_of(values);
}

Filter Checks::filter(at::IntArrayRef shape, const Window& window) const {
  TORCH_CHECK_VALUE(shape.size() == 4 && all_within(shape, 1, kMaxExtent), caller_,
                    ": weight has shape ", shape,
                    ", but [out_channels, in_channels / groups, height, width] is expected, each "
                    "from 1 to ",
                    kMaxExtent);
  TORCH_CHECK_VALUE(window.groups >= 1 && shape[0] % window.groups == 0, caller_, ": groups is ",
                    window.groups, ", but a divisor of the weight's ", shape[0],
                    " output channels is expected");
  TORCH_CHECK_VALUE(shape[1] * window.groups <= kMaxExtent, caller_, ": weight has shape ", shape,
                    " in ", window.groups, " groups, but at most ", kMaxExtent,
                    " input channels are expected");
  const Filter filter{.outputs = static_cast<int>(shape[0]),
                      .inputs = static_cast<int>(shape[1]),
                      .groups = static_cast<int>(window.groups),
                      .size = pair_of(shape.slice(2)),
                      .stride = pair("stride", window.stride, 1),
                      .dilation = pair("dilation", window.dilation, 1),
                      .symmetric = false};
  TORCH_CHECK_VALUE(product_of(shape[0] * shape[1], shape[2], shape[3]) <= kMaxWeights, caller_,
                    ": weight has shape ", shape, ", but at most ", kMaxWeights,
                    " elements are expected");
  const int64_t rows = (shape[2] - 1) * filter.dilation.y + 1;
  const int64_t columns = (shape[3] - 1) * filter.dilation.x + 1;
  TORCH_CHECK_VALUE(product_of(1, rows, columns) <= kMaxPixels, caller_, ": with dilation ",
                    window.dilation, " the kernel spans ", rows, " x ", columns,
                    " pixels, but at most ", kMaxPixels, " are expected");
  return filter;
}

int32_t Checks::depth(const Filter& filter, int input_distance, int weight_distance) const {
  const int most = std::numeric_limits<int32_t>::max() / (input_distance * weight_distance);
  TORCH_CHECK_VALUE(filter.inputs * filter.taps() <= most, caller_,
                    ": the filter is too deep for int32: an output sums ", filter.inputs, " x ",
                    filter.size.y, " x ", filter.size.x, " products of up to ", input_distance,
                    " x ", weight_distance, ", but at most ", most, " of them are expected");
  return INT32_MAX - filter.inputs * filter.taps() * input_distance * weight_distance;
}

Placement Checks::placement(const at::Tensor& input, const Filter& filter, Padding padding) const {
  TORCH_CHECK_VALUE(
      (input.dim() == 3 || input.dim() == 4) && input.size(-2) > 0 && input.size(-1) > 0, caller_,
      ": input has shape ", input.sizes(),
      ", but [batch, channels, height, width] or [channels, height, width] is expected, with at "
      "least one pixel");
  const int channels = filter.inputs * filter.groups;
  TORCH_CHECK_VALUE(input.size(-3) == channels, caller_, ": input has ", input.size(-3),
                    " channels (shape ", input.sizes(), "), but the weight expects ", channels,
                    " (groups is ", filter.groups, ")");

  const Pair span = filter.span();
  const std::array<int64_t, 4> same{(span.y - 1) / 2, (span.x - 1) / 2, span.y / 2, span.x / 2};
  TORCH_CHECK_VALUE(padding || (filter.stride.y == 1 && filter.stride.x == 1), caller_,
                    ": stride is [", filter.stride.y, ", ", filter.stride.x,
                    "], but padding='same' expects a stride of 1");
  const at::IntArrayRef sides = padding ? *padding : at::IntArrayRef(same);
  TORCH_CHECK_VALUE(sides.size() == 4 && all_within(sides, 0, kMaxExtent), caller_, ": padding is ",
                    sides, ", but four sides from 0 to ", kMaxExtent, " are expected");

  const int64_t height = std::min(input.size(-2), kMaxPixels + 1) + sides[0] + sides[2];
  const int64_t width = std::min(input.size(-1), kMaxPixels + 1) + sides[1] + sides[3];
  const int64_t batch = input.dim() == 4 ? std::max<int64_t>(input.size(0), 1) : 1;
  TORCH_CHECK_VALUE(product_of(batch, height, width) <= kMaxPixels, caller_, ": input has shape ",
                    input.sizes(), " and padding ", sides, ", but at most ", kMaxPixels,
                    " pixels are expected, padding included");
  TORCH_CHECK_VALUE(span.y <= height && span.x <= width, caller_, ": the kernel spans ", span.y,
                    " x ", span.x, " pixels, but the padded input has only ", height, " x ", width);
  TORCH_CHECK_VALUE(width * channels <= INT32_MAX, caller_, ": input has shape ", input.sizes(),
                    " and padding ", sides, ", but at most ", INT32_MAX,
                    " elements in a row of pixels are expected, padding included");

  at::DimVector shape(input.sizes().slice(0, input.dim() - 3));
  shape.append({filter.outputs, (height - span.y) / filter.stride.y + 1,
                (width - span.x) / filter.stride.x + 1});
  return {pair_of(sides), shape};
}

TypedImages Checks::residual(const OptionalTensor& residual, at::IntArrayRef output_shape) const {
  if (!residual) return {};
  const Element type = byte_or_float_type("residual's dtype", residual->scalar_type());
  exactly("residual", *residual, residual->scalar_type(), output_shape);
  return typed_images_of(*residual, type);
}

void Checks::prepared(const at::Tensor& prepared, int64_t bytes) const {
  exactly("the prepared block", prepared, at::kByte, bytes);
  const auto offset = reinterpret_cast<uintptr_t>(prepared.const_data_ptr()) % kPreparedAlignment;
  TORCH_CHECK_VALUE(prepared.is_contiguous() && offset == 0, caller_,
                    ": the prepared block has stride ", prepared.stride(0), " and starts ", offset,
                    " bytes past a multiple of ", kPreparedAlignment,
                    ", but a contiguous, aligned one is expected");
}

}  // namespace highway_ext::int8
