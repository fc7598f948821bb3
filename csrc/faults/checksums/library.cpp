// The operator that checks a convolution's result. args.h has its arithmetic.
#include <ATen/DeviceGuard.h>
#include <torch/library.h>

#include "common/checks.h"
#include "common/dispatch.h"
#include "common/tensors.h"
#include "conv/checks.h"
#include "faults/checksums/args.h"

namespace highway_ext::faults::checksums {
namespace {

constexpr const char* kCaller = "checksum_alarms";

// `expected` is [runs, run, height, width], and `slack` is [runs, height, width].
at::Tensor alarms(const at::Tensor& input, const at::Tensor& output, const at::Tensor& expected,
                  const at::Tensor& slack, const at::Tensor& constants, int64_t output_run,
                  at::IntArrayRef stride, at::OptionalIntArrayRef padding,
                  at::IntArrayRef dilation) {
  const conv::Checks check(kCaller);
  check_dense(kCaller, "input", input);
  check_float(kCaller, "input", input);
  check_dense(kCaller, "expected", expected);
  check.alike("output", output, "input", input);
  check.alike("slack", slack, "expected", expected);
  check.alike("constants", constants, "expected", expected);
  const at::ScalarType sums = input.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
  TORCH_CHECK_VALUE(expected.device() == input.device() && expected.scalar_type() == sums, kCaller,
                    ": expected is a ", expected.toString(), " on ", expected.device(), ", but ",
                    name_of(sums), " on ", input.device(), " is expected");
  TORCH_CHECK_VALUE(expected.dim() == 4 && expected.numel() > 0 && expected.size(1) <= kMostRun &&
                        slack.sizes() == expected.select(1, 0).sizes() &&
                        constants.sizes() == at::IntArrayRef{kConstants},
                    kCaller, ": expected, slack and constants have shapes ", expected.sizes(), ", ",
                    slack.sizes(), " and ", constants.sizes(),
                    ", but [runs, 1 to 16, height, width], [runs, height, width] and [3] are "
                    "expected");
  const conv::Geometry geometry = check.geometry(input.sym_sizes(), expected.sym_sizes(),
                                                 {stride, padding, dilation, expected.size(0)});
  check.limits(input, expected, geometry);
  at::DimVector shape(C10_AS_INTARRAYREF_SLOW(geometry.output_shape));
  const int64_t channels = output.dim() == input.dim() ? output.size(-3) : 0;
  shape[shape.size() - 3] = channels;
  TORCH_CHECK_VALUE(
      output.sizes() == at::IntArrayRef(shape) && channels > 0 && channels <= kMaxExtent, kCaller,
      ": output has shape ", output.sizes(), ", but the batch and the pixels of ",
      at::IntArrayRef(shape), " are expected, with 1 to ", kMaxExtent, " channels");
  TORCH_CHECK_VALUE(output_run >= 1 && output_run <= kMostRun && channels % output_run == 0,
                    kCaller, ": output_run is ", output_run, ", but a divisor of ", channels,
                    " from 1 to 16 is expected");

  const c10::DeviceGuard device_guard(input.device());
  at::Tensor found = input.new_zeros({geometry.batched ? input.size(0) : 1}, at::kBool);
  if (output.numel() == 0) return found;
  at::Tensor weights = expected.permute({0, 2, 3, 1}).contiguous();
  if (!is_aligned(weights)) weights = weights.clone();
  const at::Tensor slacks = slack.contiguous(), numbers = constants.contiguous();
  run_kernel(input.device(), CheckArgs{.dtype = dtype_of(input),
                                       .input = images_of(input),
                                       .output = images_of(output),
                                       .expected = weights.const_data_ptr(),
                                       .slack = slacks.const_data_ptr(),
                                       .constants = numbers.const_data_ptr(),
                                       .run = static_cast<int>(expected.size(1)),
                                       .output_run = static_cast<int>(output_run),
                                       .taps = pair_of(expected.sizes().slice(2)),
                                       .stride = pair_of(geometry.stride),
                                       .dilation = pair_of(geometry.dilation),
                                       .padding = pair_of(geometry.padding),
                                       .alarms = found.data_ptr<bool>()});
  return found;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(highway_ext, library) {
  library.def(
      "checksum_alarms(Tensor input, Tensor output, Tensor expected, Tensor slack, "
      "Tensor constants, int output_run, int[] stride, int[]? padding, int[] dilation) -> Tensor");
}

TORCH_LIBRARY_IMPL(highway_ext, CompositeExplicitAutograd, library) {
  library.impl("checksum_alarms", &alarms);
}

}  // namespace highway_ext::faults::checksums
