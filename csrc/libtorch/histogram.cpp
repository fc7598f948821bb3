#include <c10/util/accumulate.h>

#include <array>

#include "histogram/layout.h"
#include "histogram/ops.h"
#include "histogram/references.h"
#include "libtorch/arguments.h"

// Last, since clang cannot open the namespace `histogram` once it has seen the function.
#include "include/highway_ext/histogram.h"

namespace highway_ext {
namespace {

using histogram::Form;

at::OptionalIntArrayRef sample_dims(const std::vector<int64_t>& dim) {
  return dim.empty() ? at::OptionalIntArrayRef() : at::OptionalIntArrayRef(dim);
}

// The form that Python would choose.
Form form_for(const at::Tensor& reference, const histogram::SampleDims& dims, bool binned) {
  if (binned) return Form::kBinned;
  const bool eight_bits = reference.dtype() == at::kByte || reference.dtype() == at::kChar;
  const int64_t samples = c10::multiply_integers(dims.of_samples(reference.sizes()));
  return eight_bits && samples >= histogram::kFewestForLevels ? Form::kLevels : Form::kSorted;
}

}  // namespace

Histogram counting::histogram(const at::Tensor& x, const HistogramOptions& options) {
  const libtorch::Arguments check{"histogram"};
  const auto [low, high] = options.range().value_or(HistogramOptions::Range());
  const std::array range{low, high};
  const auto [counts, summary] =
      histogram::count(check.tensor("x", x), check.optional_tensor("mask", options.mask()),
                       sample_dims(options.dim()), options.bins(),
                       options.range() ? std::optional<at::ArrayRef<double>>(range) : std::nullopt,
                       options.nodata());
  return {counts, summary.select(-1, 0), summary.select(-1, 1)};
}

at::Tensor match_histograms(const at::Tensor& x, const at::Tensor& reference,
                            const MatchHistogramsOptions& options) {
  const libtorch::Arguments check{"match_histograms"};
  const at::Tensor samples = check.tensor("x", x), target = check.tensor("reference", reference);
  const at::OptionalIntArrayRef dim = sample_dims(options.dim());
  const Form form = form_for(target, {check.caller, dim, x.dim()}, options.bins().has_value());
  return histogram::match(
      samples, target, /*summary=*/std::nullopt, static_cast<int64_t>(form), target.scalar_type(),
      static_cast<int64_t>(histogram::Screening::kScreened), dim, options.bins(),
      checked_choice(check.caller, "ties", options.ties(), {"keep", "split"}) == "split",
      check.optional_tensor("mask", options.mask()),
      check.optional_tensor("reference_mask", options.reference_mask()), options.nodata(),
      options.strength(),
      checked_choice(check.caller, "empty", options.empty(), {"error", "keep"}) == "keep",
      options.dtype());
}

}  // namespace highway_ext
