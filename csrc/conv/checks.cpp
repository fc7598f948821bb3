#include "conv/checks.h"

#include "common/checks.h"
#include "conv/args.h"

namespace highway_ext::conv {

at::OptionalIntArrayRef padding_named(const char* caller, std::string_view name) {
  static constexpr int64_t kNone[]{0};
  const bool same = checked_choice(caller, "padding", name, {"same", "valid"}) == "same";
  return same ? at::OptionalIntArrayRef() : at::IntArrayRef(kNone);
}

void Checks::alike(const char* name, const at::Tensor& tensor, const char* other_name,
                   const at::Tensor& other) const {
  check_dense(caller_, name, tensor);
  check_same_device(caller_, name, tensor, other_name, other);
  TORCH_CHECK_TYPE(tensor.scalar_type() == other.scalar_type(), caller_, ": ", name, "'s dtype is ",
                   name_of(tensor.scalar_type()), ", but ", other_name, "'s is ",
                   name_of(other.scalar_type()));
}

at::DimVector Checks::spread(const char* name, at::IntArrayRef values, size_t count,
                             int least) const {
  TORCH_CHECK_VALUE(values.size() == 1 || values.size() == count, caller_, ": ", name, " is ",
                    values, ", but one value, or one for each of the ", count,
                    " spatial dimensions, is expected");
  TORCH_CHECK_VALUE(all_within(values, least, kMaxExtent), caller_, ": ", name, " is ", values,
                    ", but values from ", least, " to ", kMaxExtent, " are expected");
  return values.size() == count ? at::DimVector(values) : at::DimVector(count, values[0]);
}

// Returns the filter's spatial sizes.
at::DimVector Checks::filter(c10::SymIntArrayRef weight_shape, int64_t groups) const {
  TORCH_CHECK_VALUE(weight_shape.size() >= 3 && weight_shape.size() <= 5, caller_,
                    ": weight has shape ", weight_shape,
                    ", but [out_channels, in_channels / groups] and one to three more dimensions "
                    "are expected");
  at::DimVector sizes;
  for (const c10::SymInt& size : weight_shape.slice(2)) {
    sizes.push_back(size.guard_int(__FILE__, __LINE__));
  }
  TORCH_CHECK_VALUE(
      weight_shape[0] > 0 && weight_shape[1] >= 0 && all_within(sizes, 1, kMaxWeights), caller_,
      ": weight has shape ", weight_shape,
      ", but at least one output channel, and a filter whose sides are from 1 to ", kMaxWeights,
      ", are expected");
  TORCH_CHECK_VALUE(groups >= 1 && weight_shape[0] % groups == 0, caller_, ": groups is ", groups,
                    ", but a divisor of the weight's ", weight_shape[0],
                    " output channels is expected (shape ", weight_shape, ")");
  return sizes;
}

Geometry Checks::geometry(c10::SymIntArrayRef input_shape, c10::SymIntArrayRef weight_shape,
                          const Options& options) const {
  const at::DimVector sides = filter(weight_shape, options.groups);
  const size_t dims = sides.size();
  TORCH_CHECK_VALUE(input_shape.size() == dims + 2 || input_shape.size() == dims + 1, caller_,
                    ": input has shape ", input_shape, ", but the weight (shape ", weight_shape,
                    ") expects ", dims + 2, " dimensions, or ", dims + 1, " without a batch");
  for (const c10::SymInt& size : input_shape) {
    TORCH_CHECK_VALUE(size.maybe_as_int().value_or(0) >= 0, caller_, ": input has shape ",
                      input_shape, ", but sizes that are not negative are expected");
  }

  Geometry geometry;
  geometry.stride = spread("stride", options.stride, dims, 1);
  geometry.dilation = spread("dilation", options.dilation, dims, 1);
  geometry.groups = options.groups;
  geometry.batched = input_shape.size() == dims + 2;
  at::DimVector span;
  for (size_t i = 0; i < dims; ++i) span.push_back((sides[i] - 1) * geometry.dilation[i] + 1);
  if (options.padding) {
    geometry.padding = geometry.padding_after = spread("padding", *options.padding, dims, 0);
  } else {
    TORCH_CHECK_VALUE(all_within(geometry.stride, 1, 1), caller_, ": stride is ", options.stride,
                      ", but padding='same' expects a stride of 1");
    for (const int64_t extent : span) {
      geometry.padding.push_back((extent - 1) / 2);
      geometry.padding_after.push_back(extent / 2);
    }
    spread("the padding that 'same' needs", geometry.padding_after, dims, 0);
  }

  const c10::SymInt& channels = input_shape[geometry.batched ? 1 : 0];
  TORCH_CHECK_VALUE(channels % options.groups == 0 && channels / options.groups == weight_shape[1],
                    caller_, ": input has ", channels, " channels (shape ", input_shape,
                    "), but the weight (shape ", weight_shape, ") expects ", weight_shape[1],
                    " in each group, and groups is ", options.groups);

  if (geometry.batched) geometry.output_shape.push_back(input_shape[0]);
  // As in at::conv2d, an input with no channels gives an output with no channels.
  geometry.output_shape.push_back(channels == 0 ? channels : weight_shape[0]);
  for (size_t i = 0; i < dims; ++i) {
    const c10::SymInt& size = input_shape[input_shape.size() - dims + i];
    TORCH_CHECK_VALUE(size > 0 || input_shape[0] == 0 || channels == 0, caller_,
                      ": input has shape ", input_shape, ", but at least one pixel is expected");
    const c10::SymInt room = size + (geometry.padding[i] + geometry.padding_after[i] - span[i]);
    TORCH_CHECK_VALUE(room >= 0, caller_, ": the weight (shape ", weight_shape, ") spans ",
                      at::IntArrayRef(span), " with dilation ", options.dilation,
                      ", but must fit in the input (shape ", input_shape, ") with padding ",
                      at::IntArrayRef(geometry.padding));
    geometry.output_shape.push_back(room / geometry.stride[i] + 1);
  }
  return geometry;
}

Geometry Checks::conv2d(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                        const Options& options) const {
  check_dense(caller_, "input", input);
  check_float(caller_, "input", input);
  alike("weight", weight, "input", input);
  TORCH_CHECK_VALUE(weight.dim() == 4, caller_, ": weight has shape ", weight.sym_sizes(),
                    ", but [out_channels, in_channels / groups, height, width] is expected");
  if (bias.defined()) {
    alike("bias", bias, "input", input);
    TORCH_CHECK_VALUE(bias.dim() == 1 && bias.sym_size(0) == weight.sym_size(0), caller_,
                      ": bias has shape ", bias.sym_sizes(), ", but the weight (shape ",
                      weight.sym_sizes(), ") expects [", weight.sym_size(0), "]");
  }
  return geometry(input.sym_sizes(), weight.sym_sizes(), options);
}

void Checks::limits(const at::Tensor& input, const at::Tensor& weight,
                    const Geometry& geometry) const {
  check_device(caller_, "input", input);
  TORCH_CHECK_VALUE(input.size(-3) <= kMaxExtent && weight.size(0) <= kMaxExtent, caller_,
                    ": input has shape ", input.sizes(), " and weight ", weight.sizes(),
                    ", but at most ", kMaxExtent, " channels in and out are expected");
  TORCH_CHECK_VALUE(weight.numel() <= kMaxWeights, caller_, ": weight has shape ", weight.sizes(),
                    ", but at most ", kMaxWeights, " elements are expected");
  const auto padded = [&](int axis) {
    return std::min(input.size(axis - 2), kMaxPixels + 1) + geometry.padding[axis] +
           geometry.padding_after[axis];
  };
  const int64_t batch = geometry.batched ? input.size(0) : 1;
  TORCH_CHECK_VALUE(product_of(batch, padded(0), padded(1)) <= kMaxPixels, caller_,
                    ": input has shape ", input.sizes(), " and padding ",
                    at::IntArrayRef(geometry.padding), ", but at most ", kMaxPixels,
                    " pixels in the batch are expected, padding included");
}

}  // namespace highway_ext::conv
