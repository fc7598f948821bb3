// Registers the layers between convolutions. Their fake kernels are in Python.
#include <torch/library.h>

#include <string>

#include "common/numbered_dtypes.h"
#include "int8/layers/ops.h"

namespace highway_ext::int8::layers {
namespace {

at::Tensor concatenate_operator(at::TensorList tensors, at::ArrayRef<double> scales,
                                at::IntArrayRef zero_points, double output_scale,
                                int64_t output_zero_point, at::ScalarType dtype, int64_t groups,
                                const OptionalTensor& mean, const OptionalTensor& variance,
                                const OptionalTensor& weight, const OptionalTensor& bias,
                                double epsilon, int64_t activation, double negative_slope) {
  return concatenate(tensors, scales, zero_points, output_scale, output_zero_point, dtype, groups,
                     {mean, variance, weight, bias, epsilon}, activation, negative_slope);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(highway_ext, library) {
  const std::string input = "(Tensor x, float scale, int zero_point, ";
  const std::string output = "float output_scale, int output_zero_point, int dtype";
  const std::string window = "int[2] kernel_size, int[2] stride, int[2] padding, ";
  const std::string floats = "(Tensor x, float scale, Tensor? scales, int zero_point, int dtype)";
  const std::string resizing = "(Tensor x, SymInt[2] size, float[]? scale_factor, ";
  const auto define = [&](const std::string& call) { library.def((call + " -> Tensor").c_str()); };
  define("int8_quantize" + floats);
  library.def(("int8_quantize_finding_nan" + floats + " -> (Tensor, Tensor)").c_str());
  library.def("int8_restore_nan(Tensor(a!) x, Tensor found) -> ()");
  define("int8_layer_norm(Tensor x, Tensor? weight, Tensor? bias, float eps, " + output + ")");
  define("int8_dequantize" + input + "int dtype, bool channels_last)");
  define("int8_requantize" + input +
         "Tensor? residual, float residual_scale, int residual_zero_point, int activation, " +
         output + ", Tensor? gate=None, float negative_slope=0.0)");
  define(
      "int8_cat(Tensor[] tensors, float[] scales, int[] zero_points, " + output +
      ", int groups=1, Tensor? running_mean=None, Tensor? running_var=None, Tensor? weight=None, "
      "Tensor? bias=None, float eps=0.0, int activation=0, float negative_slope=0.0)");
  define("int8_max_pool2d(Tensor x, " + window + "int[2] dilation, bool ceil_mode)");
  define("int8_avg_pool2d" + input + window +
         "bool ceil_mode, bool count_include_pad, int? divisor_override, " + output + ")");
  define("int8_adaptive_avg_pool2d" + input + "SymInt[2] size, " + output + ")");
  define("int8_upsample_nearest2d" + resizing + "bool exact)");
  define("int8_upsample_bilinear2d" + resizing + "bool align_corners)");
  define("int8_rearrange(Tensor x, int[2] phases, SymInt[4] sides, int fill)");
}

// Registered for all devices, so that a wrong or mixed device gets our error, not the dispatcher's.
TORCH_LIBRARY_IMPL(highway_ext, CompositeExplicitAutograd, library) {
  library.impl("int8_quantize", kWithNumberedDtypes<&quantize>);
  library.impl("int8_quantize_finding_nan", kWithNumberedDtypes<&quantize_finding_nan>);
  library.impl("int8_restore_nan", &restore_nan);
  library.impl("int8_layer_norm", kWithNumberedDtypes<&layer_norm>);
  library.impl("int8_dequantize", kWithNumberedDtypes<&dequantize>);
  library.impl("int8_requantize", kWithNumberedDtypes<&requantize>);
  library.impl("int8_cat", kWithNumberedDtypes<&concatenate_operator>);
  library.impl("int8_max_pool2d", &max_pool);
  library.impl("int8_avg_pool2d", kWithNumberedDtypes<&average_pool>);
  library.impl("int8_adaptive_avg_pool2d", kWithNumberedDtypes<&adaptive_average_pool>);
  library.impl("int8_upsample_nearest2d", &upsample);
  library.impl("int8_upsample_bilinear2d", &upsample_bilinear);
  library.impl("int8_rearrange", &rearrange);
}

// PyTorch's fallback for negative views corrupts memory if an operator does not return the tensor
// that it writes to. This one writes only NaN, whose sign does not matter.
TORCH_LIBRARY_IMPL(highway_ext, Negative, library) {
  library.impl("int8_restore_nan", torch::CppFunction::makeFallthrough());
}

}  // namespace highway_ext::int8::layers
