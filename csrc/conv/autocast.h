// The autocast rule of a convolution.
#pragma once

#include <ATen/autocast_mode.h>

#include <optional>

namespace highway_ext::conv {

// Calls `convolve(input, weight, bias)` with the tensors as autocast wants them.
template <c10::DeviceType kDevice, typename Convolve>
at::Tensor with_autocast(const at::Tensor& input, const at::Tensor& weight,
                         const std::optional<at::Tensor>& bias, Convolve convolve) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(
      at::autocast::get_autocast_dispatch_key_from_device_type(kDevice));
  const auto cast = [](const auto& tensor) {
    return at::autocast::cached_cast(at::autocast::get_autocast_dtype(kDevice), tensor, kDevice);
  };
  return convolve(cast(input), cast(weight), cast(bias));
}

}  // namespace highway_ext::conv
