// Checks a user's lengths, and brings them to the input's device.
#include <ATen/DeviceGuard.h>

#include "common/checks.h"
#include "common/dispatch.h"
#include "common/upload.h"
#include "rnn/checks.h"
#include "rnn/executor.h"
#include "rnn/ops.h"

namespace highway_ext::rnn {

at::Tensor prepare_lengths(const at::Tensor& lengths, const at::Tensor& input) {
  check_lengths(lengths, input);
  check_device(kCaller, "input", input);
  const c10::DeviceGuard device_guard(input.device());
  const at::Device place = lengths.is_cpu() ? lengths.device() : input.device();
  // In float64 a bad length of any dtype stays bad. A narrower type could wrap it into range.
  const at::Tensor wide = lengths.to(place, at::kDouble).contiguous();
  if constexpr (kWithCuda) {
    if (wide.is_cuda()) return on_gpu::checked_lengths(wide, input.size(0));
  }
  check_length_values(wide, input.size(0));
  return upload(wide.to(at::kInt), input.device());
}

}  // namespace highway_ext::rnn
