#include "histogram/references.h"

#include <algorithm>
#include <cmath>

#include "common/checks.h"
#include "common/dispatch.h"
#include "common/upload.h"
#include "histogram/elements.h"
#include "histogram/layout.h"
#include "histogram/levels.h"
#include "histogram/values.h"

namespace highway_ext::histogram {

Form checked_form(const char* caller, int64_t form) {
  constexpr auto kLast = static_cast<int>(Form::kSteps);
  return static_cast<Form>(checked_within(caller, "the reference's form", form, 0, kLast));
}

at::Tensor new_table(const at::Tensor& like, at::DimVector rows, int64_t length,
                     at::ScalarType dtype) {
  rows.push_back(length);
  return like.new_empty(rows, dtype);
}

BinRule own_range(const char* caller, int64_t bins) {
  return {checked_bins(caller, bins), /*levels=*/false, /*given=*/false, 0, 0};
}

Prepared Prepared::checked(const char* caller, const at::Tensor& table, const at::Tensor& summary,
                           int64_t form_number, at::ScalarType sample_dtype, const char* name) {
  const Form form = checked_form(caller, form_number);
  check_dense(caller, "the reference's table", table);
  check_dense(caller, "the reference's summary", summary);
  check_same_device(caller, "the reference's summary", summary, "its table", table);
  const int64_t longest = form == Form::kSorted ? kMaxCount : kMaxBins + 1;
  const bool fits =
      table.dim() >= 1 && summary.dim() == table.dim() && summary.size(-1) == 2 &&
      table.size(-1) >= 1 && table.size(-1) <= longest &&
      table.sizes().slice(0, table.dim() - 1) == summary.sizes().slice(0, table.dim() - 1);
  const bool typed = summary.scalar_type() == at::kDouble &&
                     (table.scalar_type() == at::kDouble ||
                      (table.scalar_type() == at::kFloat && form == Form::kSorted));
  TORCH_CHECK_VALUE(fits && typed, caller, ": the ", name, " is damaged: its table is ",
                    name_of(table.scalar_type()), table.sizes(), " and its summary ",
                    name_of(summary.scalar_type()), summary.sizes());
  return {table.contiguous(), summary.contiguous(), form,
          element_of(caller, "the reference", "'s dtype", sample_dtype), name};
}

Prepared Prepared::on(at::Device device) const {
  if (table.device() == device) return *this;
  return {upload(table, device), upload(summary, device), form, type, name};
}

Reference Prepared::described() const {
  return {.form = form,
          .wide = table.scalar_type() == at::kDouble,
          .whole = is_integer(type),
          .length = table.size(-1),
          .table = table.const_data_ptr(),
          .summary = summary.const_data_ptr<double>(),
          .rows = {},
          .first_row = 0};
}

void Prepared::check_suits(const char* caller, Element output, std::optional<double> nodata,
                           Screening screening) const {
  const Demands demands{may_flatten(type, output) ? integer_range(output) : Interval{NAN, NAN},
                        screening == Screening::kScreened ? NAN : as_stored(nodata, type),
                        screening == Screening::kUnscreened};
  check_demands(caller, name, described(), rows(), demands, table.device());
}

bool may_flatten(Element samples, Element output) {
  if (!is_integer(output)) return false;
  const Interval given = integer_range(samples), held = integer_range(output);
  return !is_integer(samples) || given.low < held.low || given.high > held.high;
}

Unprepared::Unprepared(const char* caller, const at::Tensor& tensor, const Samples& samples,
                       Form form, std::optional<int64_t> bins)
    : tensor_(tensor), form_(form) {
  check_device(caller, "reference", tensor);
  TORCH_CHECK_VALUE(tensor.numel() > 0, caller, ": reference has shape ", tensor.sizes(),
                    ", but at least one sample is expected");
  const Element type = samples.values.type;
  TORCH_CHECK_VALUE(form == Form::kSorted || (form == Form::kBinned && bins) ||
                        (form == Form::kLevels && bytes_in(type) <= 2),
                    caller, ": reference cannot take form ", static_cast<int>(form));
  if (form == Form::kBinned) rule_ = own_range(caller, *bins);
  if (form == Form::kLevels) rule_ = own_range(caller, Levels::of(type).last());
  check_samples(caller, "reference", samples, tensor.device());
}

Prepared Unprepared::prepare(const Samples& part, const at::DimVector& rows) const {
  const bool sorted = form_ == Form::kSorted;
  const bool wide = !sorted || is_wide(part.values.type);
  const at::Tensor table = new_table(tensor_, rows, sorted ? part.count : rule_.bins + 1,
                                     wide ? at::kDouble : at::kFloat);
  const at::Tensor summary = new_table(tensor_, rows, 2, at::kDouble);
  if (sorted) {
    run_kernel(tensor_.device(), SortArgs{part, {table.data_ptr(), summary.data_ptr<double>()}});
  } else if (form_ == Form::kLevels) {
    run_kernel(tensor_.device(),
               LevelCountArgs{part, table.data_ptr<double>(), summary.data_ptr<double>()});
  } else {
    const Tally tally{.cumulative = table.data_ptr<double>(),
                      .summary = summary.data_ptr<double>()};
    run_kernel(tensor_.device(), CountArgs{part, rule_, tally});
  }
  return {table, summary, form_, part.values.type};
}

int64_t Unprepared::rows_in_chunk() const {
  constexpr int64_t kChunkBytes = 1 << 22;
  const int64_t bytes =
      std::max<int64_t>(kChunkBytes, tensor_.numel() * tensor_.element_size() / 16);
  return std::max<int64_t>(bytes / 8 / (rule_.bins + 1), 1);
}

void check_stored(const char* caller, const at::Tensor& table, const at::Tensor& summary,
                  int64_t form, at::ScalarType sample_dtype, std::optional<double> nodata,
                  Screening screening) {
  const Prepared prepared = Prepared::checked(caller, materialized(table.cpu()),
                                              materialized(summary.cpu()), form, sample_dtype);
  check_undamaged(caller, prepared.described(), prepared.rows(), prepared.type);
  prepared.check_suits(caller, Element::kFloat64, nodata, screening);
}

}  // namespace highway_ext::histogram
