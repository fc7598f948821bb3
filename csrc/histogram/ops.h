// The histogram operators, on the CPU or the GPU.
//
// `dim` names the dimensions that hold samples, or all if it is absent. Every other position is a
// row. A summary is a double tensor with the rows' shape and a last dimension of two, and `form` is
// a Form: args.h describes both.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <tuple>

#include "common/tensors.h"

namespace highway_ext::histogram {

// From this many samples on, counting an 8-bit row's 256 values is quicker than ranking it.
constexpr int64_t kFewestForLevels = 512;

// Returns int64 counts, and a summary of each row's low and high.
std::tuple<at::Tensor, at::Tensor> count(const at::Tensor& x, const OptionalTensor& mask,
                                         at::OptionalIntArrayRef dim, int64_t bins,
                                         std::optional<at::ArrayRef<double>> range);

// Returns a reference's table and summary. Only Form::kBinned reads `bins`.
std::tuple<at::Tensor, at::Tensor> prepare(const at::Tensor& reference, const OptionalTensor& mask,
                                           at::OptionalIntArrayRef dim, int64_t form,
                                           std::optional<int64_t> bins);

// Turns [..., bins] counts into the table of Form::kBinned.
at::Tensor accumulate(const at::Tensor& counts);

// With a summary, `reference` is a table in this form. Without one it is samples, which are brought
// into this form first.
at::Tensor match(const at::Tensor& x, const at::Tensor& reference, const OptionalTensor& summary,
                 int64_t form, at::OptionalIntArrayRef dim, std::optional<int64_t> bins, bool split,
                 const OptionalTensor& mask, const OptionalTensor& reference_mask,
                 std::optional<double> nodata, double strength);

void match_out(const at::Tensor& x, const at::Tensor& reference, const OptionalTensor& summary,
               int64_t form, at::OptionalIntArrayRef dim, std::optional<int64_t> bins, bool split,
               const OptionalTensor& mask, const OptionalTensor& reference_mask,
               std::optional<double> nodata, double strength, const at::Tensor& out);

}  // namespace highway_ext::histogram
