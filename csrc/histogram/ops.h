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
                                         std::optional<at::ArrayRef<double>> range,
                                         std::optional<double> nodata);

// Returns a reference's table and summary. Only Form::kBinned reads `bins`.
std::tuple<at::Tensor, at::Tensor> prepare(const at::Tensor& reference, const OptionalTensor& mask,
                                           at::OptionalIntArrayRef dim, int64_t form,
                                           std::optional<int64_t> bins,
                                           std::optional<double> nodata);

// Checks a histogram, and returns its table and summary in Form::kBinned.
std::tuple<at::Tensor, at::Tensor> accumulate(const at::Tensor& counts, const at::Tensor& low,
                                              const at::Tensor& high);

// Returns only the table, and checks no values. A count that is not positive and finite is zero.
at::Tensor running_sums(const at::Tensor& counts);

// With a summary, `reference` is a table in this form, made from samples of `sample_dtype`, and
// `screening` is its Screening (references.h). A table in Form::kBinned may be on the host. Without
// a summary, `reference` is samples, which are brought into this form first.
//
// `strengths` replaces `strength`, and broadcasts to the rows. `source` is a table like the
// reference's, and gives each sample its quantile. Both may be on the host, a source if it is
// binned.
at::Tensor match(const at::Tensor& x, const at::Tensor& reference, const OptionalTensor& summary,
                 int64_t form, at::ScalarType sample_dtype, int64_t screening,
                 at::OptionalIntArrayRef dim, std::optional<int64_t> bins, bool split,
                 const OptionalTensor& mask, const OptionalTensor& reference_mask,
                 std::optional<double> nodata, double strength, bool keep_empty,
                 std::optional<at::ScalarType> dtype, const OptionalTensor& strengths = {},
                 const OptionalTensor& source = {}, const OptionalTensor& source_summary = {},
                 int64_t source_form = 0, std::optional<at::ScalarType> source_dtype = {},
                 int64_t source_screening = 0);

// With `truncate`, integers are rounded towards zero. That is for exact matching on the CPU, of
// samples of up to 16 bits, with ties kept.
void match_out(const at::Tensor& x, const at::Tensor& reference, const OptionalTensor& summary,
               int64_t form, at::ScalarType sample_dtype, int64_t screening,
               at::OptionalIntArrayRef dim, std::optional<int64_t> bins, bool split,
               const OptionalTensor& mask, const OptionalTensor& reference_mask,
               std::optional<double> nodata, double strength, bool keep_empty,
               const at::Tensor& out, const OptionalTensor& strengths = {},
               const OptionalTensor& source = {}, const OptionalTensor& source_summary = {},
               int64_t source_form = 0, std::optional<at::ScalarType> source_dtype = {},
               int64_t source_screening = 0, bool truncate = false);

}  // namespace highway_ext::histogram
