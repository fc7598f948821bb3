// Registers the layers between convolutions. Their fake kernels are in Python.
#include <torch/library.h>

#include <string>

#include "common/numbered_dtypes.h"
#include "int8/layers/ops.h"

namespace highway_ext::int8::layers {

TORCH_LIBRARY_FRAGMENT(highway_ext, library) {
  const std::string input = "(Tensor x, float scale, int zero_point, ";
  const std::string output = "float output_scale, int output_zero_point, int dtype)";
  const std::string window = "int[2] kernel_size, int[2] stride, int[2] padding, ";
  const auto define = [&](const std::string& call) { library.def((call + " -> Tensor").c_str()); };
  define("int8_quantize(Tensor x, float scale, Tensor? scales, int zero_point, int dtype)");
  define("int8_dequantize" + input + "int dtype, bool channels_last)");
  define("int8_requantize" + input +
         "Tensor? residual, float residual_scale, int residual_zero_point, int activation, " +
         output);
  define("int8_cat(Tensor[] tensors, float[] scales, int[] zero_points, " + output);
  define("int8_max_pool2d(Tensor x, " + window + "int[2] dilation, bool ceil_mode)");
  define("int8_avg_pool2d" + input + window +
         "bool ceil_mode, bool count_include_pad, int? divisor_override, " + output);
  define("int8_adaptive_avg_pool2d" + input + "SymInt[2] size, " + output);
  define("int8_upsample_nearest2d(Tensor x, SymInt[2] size, float[]? scale_factor, bool exact)");
}

// Registered for all devices, so that a wrong or mixed device gets our error, not the dispatcher's.
TORCH_LIBRARY_IMPL(highway_ext, CompositeExplicitAutograd, library) {
  library.impl("int8_quantize", kWithNumberedDtypes<&quantize>);
  library.impl("int8_dequantize", kWithNumberedDtypes<&dequantize>);
  library.impl("int8_requantize", kWithNumberedDtypes<&requantize>);
  library.impl("int8_cat", kWithNumberedDtypes<&concatenate>);
  library.impl("int8_max_pool2d", &max_pool);
  library.impl("int8_avg_pool2d", kWithNumberedDtypes<&average_pool>);
  library.impl("int8_adaptive_avg_pool2d", kWithNumberedDtypes<&adaptive_average_pool>);
  library.impl("int8_upsample_nearest2d", &upsample);
}

}  // namespace highway_ext::int8::layers
