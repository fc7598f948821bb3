// Registers the layers between convolutions. Their fake kernels are in Python.
#include <torch/library.h>

#include <string>

#include "int8/layers/ops.h"

namespace highway_ext::int8::layers {

TORCH_LIBRARY_FRAGMENT(highway_ext, library) {
  const std::string input = "(Tensor x, float scale, int zero_point, ";
  const std::string output = "float output_scale, int output_zero_point, ScalarType dtype)";
  const std::string window = "int[2] kernel_size, int[2] stride, int[2] padding, ";
  const auto define = [&](const std::string& call) { library.def((call + " -> Tensor").c_str()); };
  define("int8_quantize(Tensor x, float scale, Tensor? scales, int zero_point, ScalarType dtype)");
  define("int8_dequantize" + input + "ScalarType dtype, bool channels_last)");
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
  library.impl("int8_quantize", &quantize);
  library.impl("int8_dequantize", &dequantize);
  library.impl("int8_requantize", &requantize);
  library.impl("int8_cat", &concatenate);
  library.impl("int8_max_pool2d", &max_pool);
  library.impl("int8_avg_pool2d", &average_pool);
  library.impl("int8_adaptive_avg_pool2d", &adaptive_average_pool);
  library.impl("int8_upsample_nearest2d", &upsample);
}

}  // namespace highway_ext::int8::layers
