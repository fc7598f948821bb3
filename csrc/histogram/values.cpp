#include "histogram/values.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/_assert_async.h>

#include <algorithm>
#include <cmath>
#include <string>
#include <string_view>
#include <vector>

#include "common/checks.h"
#include "common/dispatch.h"
#include "histogram/validity.h"

namespace highway_ext::histogram {
namespace {

// Such as "[1, 2]" for an item of a contiguous tensor, and nothing for a scalar.
std::string index_text(int64_t item, at::IntArrayRef sizes) {
  std::vector<int64_t> index(sizes.size());
  for (size_t dim = sizes.size(); dim-- > 0; item /= sizes[dim]) index[dim] = item % sizes[dim];
  return sizes.empty() ? "" : c10::str(at::IntArrayRef(index));
}

// As Python writes a float.
std::string float_text(double value) {
  const std::string text = c10::str(value);
  return text.find_first_not_of("-0123456789") == std::string::npos ? text + ".0" : text;
}

// The functions below return what is wrong with a row, or null.

template <typename Real>
const char* damage_in_samples(const Real* samples, int64_t length, double count) {
  if (!(count >= 0 && count <= static_cast<double>(length) && count == std::floor(count))) {
    return "a number of samples that does not fit its table";
  }
  const Real* end = samples + static_cast<int64_t>(count);
  const auto is_nan = [](Real value) { return std::isnan(value); };
  if (std::any_of(samples, end, is_nan) || !std::all_of(end, samples + length, is_nan)) {
    return "another number of samples than it says";
  }
  return std::is_sorted(samples, end) ? nullptr : "samples that are out of order";
}

const char* damage_in_bins(const double* running, int64_t length, Interval range,
                           std::optional<Element> levels_of) {
  const double* end = running + length;
  if (!std::all_of(running, end, is_count) || !std::is_sorted(running, end)) {
    return "a count that is negative or not finite";
  }
  if (!levels_of) {
    const bool ordered = range.low <= range.high && is_finite(range.low) == is_finite(range.high);
    return ordered && length > 1 && length - 1 <= kMaxBins ? nullptr : "no valid bins";
  }
  const bool whole = std::all_of(running, end, [](double count) {
    return count == std::floor(count) && count <= static_cast<double>(kMaxCount);
  });
  const Levels levels = Levels::of(*levels_of);
  const bool fits = bytes_in(*levels_of) <= 2 && length == levels.last() + 1 &&
                    range.low == levels.value(0) && range.high == levels.value(levels.last());
  return whole && fits ? nullptr : "no valid counts of its dtype's values";
}

const char* damage_in_row(const Reference& reference, int64_t row, Element type) {
  const double* summary = reference.summary + 2 * row;
  const int64_t length = reference.length;
  if (!reference.wide) {
    const float* samples = static_cast<const float*>(reference.table) + row * length;
    return damage_in_samples(samples, length, summary[0]);
  }
  const double* table = static_cast<const double*>(reference.table) + row * length;
  if (reference.form == Form::kSorted) return damage_in_samples(table, length, summary[0]);
  return damage_in_bins(table, length, {summary[0], summary[1]},
                        reference.form == Form::kLevels ? std::optional(type) : std::nullopt);
}

}  // namespace

void check_samples(const char* caller, const char* name, const Samples& samples,
                   [[maybe_unused]] at::Device device) {
  const View& view = samples.values;
  if (view.type != Element::kInt64 || samples.rows == 0 || samples.count == 0) return;
#ifdef HIGHWAY_EXT_WITH_CUDA
  if (device.is_cuda()) {
    return cuda::assert_int64(samples, std::string_view(name) != "x", current_cuda_context());
  }
#endif
  for (int64_t row = 0; row < samples.rows; ++row) {
    const int64_t* start = static_cast<const int64_t*>(view.data) + view.rows(row);
    for (int64_t at = 0; at < samples.count; ++at) {
      const int64_t sample = start[view.samples(at)];
      TORCH_CHECK_VALUE(survives_double(sample), caller, ": ", name, " holds ", sample,
                        ", which float64 would round, but integers within 2^53 are expected");
    }
  }
}

void check_holds_no_nan(const Samples& samples, at::ScalarType result,
                        [[maybe_unused]] at::Device device) {
  if (samples.count == 0) return;
  Samples unmasked = samples;
  unmasked.mask.data = nullptr;
#ifdef HIGHWAY_EXT_WITH_CUDA
  if (device.is_cuda()) {
    // Without a mask, the matching kernels assert this from their counts, which costs no pass.
    if (samples.mask.data != nullptr) cuda::assert_holds_no_nan(unmasked, current_cuda_context());
    return;
  }
#endif
  TORCH_CHECK_VALUE(cpu::all_take_part(unmasked),
                    "match_histograms: x holds NaN, which the result's dtype, ", name_of(result),
                    ", cannot hold. Pass a nodata= to stand for it, or a floating dtype=.");
}

void check_counts(const at::Tensor& counts, const at::Tensor& summary) {
  const double *values = counts.const_data_ptr<double>(),
               *limits = summary.const_data_ptr<double>();
  const int64_t rows = summary.numel() / 2, bins = counts.size(-1);
  if (rows == 0) return;
#ifdef HIGHWAY_EXT_WITH_CUDA
  if (counts.is_cuda()) {
    return cuda::assert_counts(values, rows, bins, limits, current_cuda_context());
  }
#endif
  for (int64_t item = 0; item < rows * bins; ++item) {
    TORCH_CHECK_VALUE(is_count(values[item]), "Histogram: counts", index_text(item, counts.sizes()),
                      " is ", values[item], ", but a finite count, at least 0 is expected");
  }
  const at::IntArrayRef shape = counts.sizes().slice(0, counts.dim() - 1);
  for (int64_t item = 0; item < 2 * rows; ++item) {
    const bool is_high = item % 2 == 1, finite = is_finite(limits[item]);
    TORCH_CHECK_VALUE(finite && (!is_high || limits[item] >= limits[item - 1]),
                      "Histogram: ", is_high ? "high" : "low", index_text(item / 2, shape), " is ",
                      float_text(limits[item]), ", but ",
                      finite ? "a value that is at least low" : "a finite value", " is expected");
  }
}

void check_demands(const char* caller, const char* name, const Reference& reference, int64_t rows,
                   const Demands& demands, [[maybe_unused]] at::Device device) {
  if (rows == 0 || (std::isnan(demands.integers.high) && std::isnan(demands.nodata))) return;
#ifdef HIGHWAY_EXT_WITH_CUDA
  if (device.is_cuda()) {
    return cuda::assert_demands(reference, rows, demands, current_cuda_context());
  }
#endif
  for (int64_t row = 0; row < rows; ++row) {
    const Quantiles quantiles(reference, row);
    if (quantiles.empty()) continue;
    TORCH_CHECK_VALUE(!holds_nodata(quantiles, demands), caller, ": nodata is ", demands.nodata,
                      ", but ", name, " was made without that, and ",
                      quantiles.has_samples() ? "holds" : "may count",
                      " it. Give nodata to prepare_reference or histogram too.");
    const Interval reach = reach_of(quantiles);
    TORCH_CHECK_VALUE(!flattens(reach, reference.whole, demands.integers), caller,
                      ": reference has a row from ", reach.low, " to ", reach.high,
                      ", which a result of integers from ", demands.integers.low, " to ",
                      demands.integers.high,
                      " would flatten. Pass a dtype= that holds those values, such as "
                      "torch.float32, or scale the reference.");
  }
}

void check_no_row_lacks(const char* name, const Samples& input, const Indexer& to_table,
                        int64_t table_rows, const std::function<bool(int64_t)>& is_empty) {
  std::vector<int64_t> empty;
  for (int64_t row = 0; row < table_rows; ++row) {
    if (is_empty(row)) empty.push_back(row);
  }
  for (int64_t row = 0; row < input.rows && !empty.empty(); ++row) {
    const bool lacks = std::binary_search(empty.begin(), empty.end(), to_table(row));
    TORCH_CHECK_VALUE(!lacks || !cpu::any_takes_part(input, row),
                      "match_histograms: every sample of ", name,
                      " is masked, NaN or nodata for row ", row,
                      " of x, but at least one must take part. Pass empty=\"keep\" to "
                      "leave such rows as they are.");
  }
}

void check_strengths(const at::Tensor& strengths) {
  if (!strengths.is_cpu()) {
    return at::_assert_async(((strengths >= 0) & (strengths <= 1)).all(),
                             "match_histograms: strength must be from 0 to 1");
  }
  const double* values = strengths.const_data_ptr<double>();
  for (int64_t item = 0; item < strengths.numel(); ++item) {
    TORCH_CHECK_VALUE(values[item] >= 0 && values[item] <= 1, "match_histograms: strength",
                      index_text(item, strengths.sizes()), " is ", float_text(values[item]),
                      ", but a value from 0 to 1 is expected");
  }
}

void check_undamaged(const char* caller, const Reference& reference, int64_t rows, Element type) {
  for (int64_t row = 0; row < rows; ++row) {
    const char* damage = damage_in_row(reference, row, type);
    TORCH_CHECK_VALUE(damage == nullptr, caller, ": the reference is damaged: row ", row, " has ",
                      damage);
  }
}

}  // namespace highway_ext::histogram
