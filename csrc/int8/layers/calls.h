// What the operators of the layers between convolutions share.
#pragma once

#include <ATen/DeviceGuard.h>

#include <algorithm>

#include "int8/layers/checks.h"
#include "int8/outputs.h"

namespace highway_ext::int8::layers {

inline at::Tensor new_images(const LayerChecks& check, const at::Tensor& like,
                             at::IntArrayRef sizes, at::ScalarType dtype) {
  check.shape("the result", sizes);
  return new_channels_last(sizes, like.options().dtype(dtype));
}

// Returns the distance between the pixels of a channels-last tensor.
inline int64_t pitch_of(const at::Tensor& x) {
  for (const int dim : {3, 2, 0}) {
    if (x.size(dim) > 1) return x.stride(dim);
  }
  return x.stride(3) >= x.size(1) ? x.stride(3) : x.size(1);
}

// Returns `x` if it is channels-last with evenly spaced pixels, and otherwise such a copy.
inline at::Tensor evenly_spaced(const at::Tensor& x) {
  const int64_t pitch = pitch_of(x);
  const auto has = [&](int dim, int64_t stride) {
    return x.size(dim) == 1 || x.stride(dim) == stride;
  };
  const bool suits = pitch >= x.size(1) &&
                     product_of(pitch, x.size(2), x.size(3)) <= kMaxElements && has(1, 1) &&
                     has(2, pitch * x.size(3)) && has(0, pitch * x.size(3) * x.size(2));
  return suits ? x : x.clone(at::MemoryFormat::ChannelsLast);
}

// Some of a batch's images: all of them, unless they have too many elements for a kernel.
struct Part {
  int64_t first;
  int count;

  TypedImages strided(const at::Tensor& tensor, Element type) const {
    TypedImages images = typed_images_of(tensor, type);
    images.data += first * images.batch_stride * size_of(type);
    images.batch = count;
    return images;
  }

  // The tensor must be evenly spaced. This gives its dimensions of size one their usual strides.
  TypedImages packed(const at::Tensor& tensor, Element type) const {
    TypedImages images = strided(tensor, type);
    images.channel_stride = 1;
    images.column_stride = pitch_of(tensor);
    images.row_stride = images.column_stride * images.width;
    images.batch_stride = images.row_stride * images.height;
    return images;
  }
};

// Runs the layer that `describe` gives for each Part of the tensors, of which the first is written.
template <typename Describe>
void run_in_parts(at::TensorList tensors, Describe describe) {
  const at::Tensor& output = tensors.front();
  if (output.numel() == 0) return;
  const c10::DeviceGuard device_guard(output.device());
  const int64_t batch = output.size(0);
  int64_t most = batch;
  for (const at::Tensor& x : tensors) {
    const int64_t image = std::max({x.numel() / batch, x.stride(0), int64_t{1}});
    most = std::clamp<int64_t>(kMaxElements / image, 1, most);
  }
  for (int64_t first = 0; first < batch; first += most) {
    const Part part{first, static_cast<int>(std::min(most, batch - first))};
    Recorder::run(output.device(), Layer(describe(part)));
  }
}

// It lacks the input, which `with_input` adds.
inline Quantization checked_output(const LayerChecks& check, at::ScalarType dtype, double scale,
                                   int64_t zero_point) {
  Quantization q{};
  q.weight_scale.value = q.residual_scale.value = q.curve_gain.value = 1;
  q.output_type = check.byte_or_float_type("dtype", dtype);
  q.output_scale.value = check.scale("output_scale", scale);
  q.output_zero_point.value = check.zero_point("output_zero_point", zero_point, q.output_type);
  return q;
}

inline Quantization with_input(const LayerChecks& check, Quantization q, const char* name,
                               const at::Tensor& x, double scale, int64_t zero_point) {
  q.input_type = check.byte_images(name, x);
  q.input_scale.value = check.scale("scale", scale);
  q.input_zero_point.value = check.zero_point("zero_point", zero_point, q.input_type);
  return q;
}

inline Rescaling rescaling_of(const Quantization& q) {
  return {multiplier_of(q, 0), constants_of(q)};
}

}  // namespace highway_ext::int8::layers
