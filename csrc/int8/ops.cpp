#include "int8/ops.h"

#include <ATen/DeviceGuard.h>
#include <ATen/ops/empty.h>

#include <stdexcept>

#include "common/dispatch.h"
#include "int8/checks.h"
#include "int8/outputs.h"
#include "int8/parameters.h"
#include "int8/timing.h"

namespace highway_ext::int8 {
namespace {

// Whatever the zero point, some value of an 8-bit type is at least this far from it.
constexpr int kLeastDistance = 128;

Filter symmetric_filter(const Checks& check, at::IntArrayRef weight_shape, const Window& window) {
  Filter filter = check.filter(weight_shape, window);
  filter.symmetric = true;
  check.depth(filter, kLeastDistance, kLeastDistance);
  return filter;
}

int64_t block_bytes(at::Device device, const Filter& filter) {
  if constexpr (kWithCuda) {
    if (device.is_cuda()) return cuda::prepared_bytes(filter);
  }
  return cpu::prepared_bytes(filter);
}

at::Tensor new_prepared(at::Device device, const Parameters& parameters) {
  at::Tensor prepared =
      at::empty({block_bytes(device, parameters.filter())}, at::dtype(at::kByte).device(device));
  run_kernel(device, parameters.args(prepared));
  return prepared;
}

at::Tensor new_output(const at::Tensor& input, at::IntArrayRef shape, at::ScalarType dtype,
                      std::optional<bool> channels_last) {
  const at::TensorOptions options = input.options().dtype(dtype);
  if (channels_last == true && shape.size() == 4) return new_channels_last(shape, options);
  if (!channels_last.value_or(input.suggest_memory_format() == at::MemoryFormat::ChannelsLast)) {
    return at::empty(shape, options);
  }
  if (shape.size() == 4) return at::empty(shape, options, at::MemoryFormat::ChannelsLast);
  return at::empty({shape[1], shape[2], shape[0]}, options).permute({2, 0, 1});
}

}  // namespace

at::Tensor conv2d(const char* caller, const at::Tensor& input, const at::Tensor& weight,
                  const OptionalTensor& bias, const OptionalTensor& residual, const Window& window,
                  Padding padding, const Requantization& requantization) {
  const Checks check(caller, "input", input);
  const Element input_type = check.byte_type("input's dtype", input.scalar_type());
  const Filter filter = check.filter(weight.sizes(), window);
  const Placement placement = check.placement(input, filter, padding);
  const TypedImages added = check.residual(residual, placement.output_shape);

  const c10::DeviceGuard device_guard(input.device());
  const Parameters parameters(check, filter, weight, bias, input_type,
                              residual ? std::optional(added.type) : std::nullopt, requantization);
  at::Tensor output = new_output(input, placement.output_shape,
                                 requantization.out_dtype.value_or(at::kInt), std::nullopt);
  if (output.numel() == 0) return output;

  const at::Tensor prepared = new_prepared(input.device(), parameters);
  try {
    run_kernel(input.device(),
               ConvolveArgs{.filter = parameters.filter(),
                            .prepared = bytes_of(prepared),
                            .padding = placement.padding,
                            .input = typed_images_of(input, input_type),
                            .output = typed_images_of(output, parameters.output_type()),
                            .residual = added,
                            .gain = nullptr,
                            .shift = nullptr,
                            .checks_sums = bias && !requantization.out_dtype,
                            .benchmarks = wants_timing()});
  } catch (const std::overflow_error& error) {
    TORCH_CHECK_VALUE(false, caller, ": ", error.what());
  }
  return output;
}

at::Tensor prepare(const char* caller, const at::Tensor& weight, const OptionalTensor& bias,
                   const Window& window, at::ScalarType input_dtype,
                   std::optional<at::ScalarType> residual_dtype,
                   const Requantization& requantization) {
  const Checks check(caller, "weight", weight);
  const Filter filter = check.filter(weight.sizes(), window);
  const Element input_type = check.byte_type("input_dtype", input_dtype);
  std::optional<Element> residual_type;
  if (residual_dtype) residual_type = check.byte_or_float_type("residual_dtype", *residual_dtype);

  const c10::DeviceGuard device_guard(weight.device());
  const Parameters parameters(check, filter, weight, bias, input_type, residual_type,
                              requantization);
  TORCH_CHECK_VALUE(parameters.filter().symmetric, caller, ": weight is ",
                    name_of(weight.scalar_type()),
                    ", but a symmetric one is expected: int8 about 0, or uint8 about 128");
  return new_prepared(weight.device(), parameters);
}

int64_t prepared_bytes(const char* caller, at::Device device, at::IntArrayRef weight_shape,
                       const Window& window, bool curved) {
  Filter filter = symmetric_filter(Checks(caller, "weight", device), weight_shape, window);
  filter.curved = curved;
  return block_bytes(device, filter);
}

at::Tensor convolve(const char* caller, const at::Tensor& input, const at::Tensor& prepared,
                    const OptionalTensor& residual, const OptionalTensor& gain,
                    const OptionalTensor& shift, at::IntArrayRef weight_shape, const Window& window,
                    Padding padding, at::ScalarType out_dtype, std::optional<bool> channels_last) {
  const Checks check(caller, "input", input);
  const Element input_type = check.byte_type("input's dtype", input.scalar_type());
  const Element output_type = check.byte_or_float_type("out_dtype", out_dtype);
  Filter filter = symmetric_filter(check, weight_shape, window);
  filter.curved = prepared.numel() > block_bytes(input.device(), filter);
  const Placement placement = check.placement(input, filter, padding);
  const TypedImages added = check.residual(residual, placement.output_shape);
  check.prepared(prepared, block_bytes(input.device(), filter));
  TORCH_CHECK_VALUE(is_float(output_type) || !(gain || shift), caller, ": out_dtype is ",
                    name_of(out_dtype), ", but a gain or a float bias needs a float type");
  if (gain) {
    check.exactly("gain", *gain, at::kFloat,
                  gain->numel() == 1 ? gain->sizes() : at::IntArrayRef());
  }
  if (shift) check.exactly("float_bias", *shift, at::kFloat, filter.outputs);

  const c10::DeviceGuard device_guard(input.device());
  at::Tensor output = new_output(input, placement.output_shape, out_dtype, channels_last);
  if (output.numel() == 0) return output;

  const at::Tensor shifts = shift ? shift->contiguous() : at::Tensor();
  const ConvolveArgs args{.filter = filter,
                          .prepared = bytes_of(prepared),
                          .padding = placement.padding,
                          .input = typed_images_of(input, input_type),
                          .output = typed_images_of(output, output_type),
                          .residual = added,
                          .gain = gain ? gain->const_data_ptr<float>() : nullptr,
                          .shift = shift ? shifts.const_data_ptr<float>() : nullptr,
                          .checks_sums = false,
                          .benchmarks = wants_timing()};
  Recorder::note_constant(prepared);
  Recorder::run(input.device(), args);
  return output;
}

}  // namespace highway_ext::int8
