#include "histogram/ops.h"

#include <ATen/DeviceGuard.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty_like.h>

#include <cmath>

#include "common/checks.h"
#include "histogram/backend.h"
#include "histogram/cpu/kernels.h"
#include "histogram/layout.h"

namespace highway_ext::histogram {
namespace {

constexpr const char* kMatch = "match_histograms";
// A reference that is binned row for row with the input goes in chunks of about this much table.
constexpr int64_t kChunkBytes = 1 << 22;

const Backend& checked_backend(const char* caller, const char* name, const at::Tensor& tensor) {
  check_device(caller, name, tensor);
  return backend_for<Backend>(tensor.device());
}

at::Tensor new_table(const at::Tensor& beside, at::DimVector rows, int64_t length,
                     at::ScalarType dtype) {
  rows.push_back(length);
  return beside.new_empty(rows, dtype);
}

Form checked_form(const char* caller, int64_t form) {
  constexpr auto kLast = static_cast<int>(Form::kSteps);
  return static_cast<Form>(checked_within(caller, "the reference's form", form, 0, kLast));
}

BinRule levels_of(Element type) {
  const double low = type == Element::kInt8 ? -128 : 0;
  return {255, /*levels=*/true, /*given=*/true, low, low + 255};
}

BinRule own_range(const char* caller, int64_t bins) {
  return {checked_bins(caller, bins), /*levels=*/false, /*given=*/false, 0, 0};
}

// A reference that is given as samples.
class Unprepared {
 public:
  Unprepared(const char* caller, const at::Tensor& tensor, const Samples& samples, Form form,
             std::optional<int64_t> bins)
      : backend_(checked_backend(caller, "reference", tensor)), tensor_(tensor), form_(form) {
    TORCH_CHECK_VALUE(tensor.numel() > 0, caller, ": reference has shape ", tensor.sizes(),
                      ", but at least one sample is expected");
    TORCH_CHECK_VALUE(!tensor.is_cpu() || cpu::any_takes_part(samples), caller,
                      ": every sample of reference is masked, NaN or nodata, but at least one must "
                      "take part");
    const Element type = samples.values.type;
    TORCH_CHECK_VALUE(form == Form::kSorted || (form == Form::kBinned && bins) ||
                          (form == Form::kLevels && is_byte(type)),
                      caller, ": reference cannot take form ", static_cast<int>(form));
    if (form != Form::kSorted) {
      rule_ = form == Form::kLevels ? levels_of(type) : own_range(caller, *bins);
    }
  }

  // Returns the table and the summary of `part`, whose rows have this shape.
  std::tuple<at::Tensor, at::Tensor> prepare(const Samples& part, const at::DimVector& rows) const {
    const bool sorted = form_ == Form::kSorted;
    const bool wide = !sorted || is_wide(part.values.type);
    const at::Tensor table = new_table(tensor_, rows, sorted ? part.count : rule_.bins + 1,
                                       wide ? at::kDouble : at::kFloat);
    const at::Tensor summary = new_table(tensor_, rows, 2, at::kDouble);
    if (sorted) {
      backend_.sort(part, {table.data_ptr(), summary.data_ptr<double>()});
    } else {
      backend_.count(part, rule_, {nullptr, table.data_ptr<double>(), summary.data_ptr<double>()});
    }
    return {table, summary};
  }

  int64_t rows_in_chunk() const { return std::max<int64_t>(kChunkBytes / 8 / (rule_.bins + 1), 1); }

 private:
  const Backend& backend_;
  const at::Tensor& tensor_;
  Form form_;
  BinRule rule_{};
};

void check_prepared(const at::Tensor& table, const at::Tensor& summary, Form form) {
  check_beside(kMatch, "the reference's summary", summary, "its table", table);
  const bool fits =
      table.dim() >= 1 && summary.dim() == table.dim() && summary.size(-1) == 2 &&
      table.size(-1) >= 1 && table.size(-1) <= kMaxCount &&
      table.sizes().slice(0, table.dim() - 1) == summary.sizes().slice(0, table.dim() - 1);
  const bool typed = summary.scalar_type() == at::kDouble &&
                     (table.scalar_type() == at::kDouble ||
                      (table.scalar_type() == at::kFloat && form == Form::kSorted));
  TORCH_CHECK_VALUE(fits && typed, kMatch, ": the reference is damaged: its table is ",
                    name_of(table.scalar_type()), table.sizes(), " and its summary ",
                    name_of(summary.scalar_type()), summary.sizes());
}

void check_out(const at::Tensor& out, const at::Tensor& x) {
  check_beside(kMatch, "out", out, "x", x);
  check_shape(kMatch, "out", out, x.sizes());
  TORCH_CHECK_VALUE(at::has_internal_overlap(out) != at::MemOverlap::Yes, kMatch,
                    ": out has strides ", out.strides(), ", but its elements must not overlap");
}

bool is_same_view(const at::Tensor& a, const at::Tensor& b) {
  return a.const_data_ptr() == b.const_data_ptr() && a.strides() == b.strides() &&
         a.itemsize() == b.itemsize();
}

}  // namespace

std::tuple<at::Tensor, at::Tensor> count(const at::Tensor& x, const OptionalTensor& mask,
                                         at::OptionalIntArrayRef dim, int64_t bins,
                                         std::optional<at::ArrayRef<double>> range) {
  const Backend& backend = checked_backend("histogram", "x", x);
  const SampleDims dims("histogram", dim, x.dim());
  const Samples samples = dims.samples("x", x, "mask", mask, std::nullopt);
  BinRule rule = own_range("histogram", bins);
  if (range) {
    TORCH_CHECK_VALUE(range->size() == 2 && std::isfinite(range->front()) &&
                          std::isfinite(range->back()) && range->front() <= range->back(),
                      "histogram: range is ", *range,
                      ", but a finite (low, high) with low <= high is expected");
    rule = {rule.bins, /*levels=*/false, /*given=*/true, range->front(), range->back()};
  }

  const c10::DeviceGuard device_guard(x.device());
  const at::Tensor counts = new_table(x, dims.of_rows(x.sizes()), bins, at::kLong);
  const at::Tensor summary = new_table(x, dims.of_rows(x.sizes()), 2, at::kDouble);
  if (x.numel() > 0) {
    backend.count(samples, rule, {counts.data_ptr<int64_t>(), nullptr, summary.data_ptr<double>()});
  } else {
    counts.zero_();
    summary.fill_(rule.low).select(-1, 1).fill_(rule.high);
  }
  return {counts, summary};
}

std::tuple<at::Tensor, at::Tensor> prepare(const at::Tensor& reference, const OptionalTensor& mask,
                                           at::OptionalIntArrayRef dim, int64_t form,
                                           std::optional<int64_t> bins) {
  constexpr const char* kCaller = "prepare_reference";
  const SampleDims dims(kCaller, dim, reference.dim());
  const Samples samples = dims.samples("reference", reference, "mask", mask, std::nullopt);
  const Unprepared unprepared(kCaller, reference, samples, checked_form(kCaller, form), bins);
  const c10::DeviceGuard device_guard(reference.device());
  return unprepared.prepare(samples, dims.of_rows(reference.sizes()));
}

at::Tensor accumulate(const at::Tensor& counts) {
  const Backend& backend = checked_backend("Histogram", "counts", counts);
  TORCH_CHECK_VALUE(counts.dim() >= 1,
                    "Histogram: counts is a scalar, but [..., bins] is expected");
  const int bins = checked_bins("Histogram", counts.size(-1));
  const c10::DeviceGuard device_guard(counts.device());
  const at::Tensor values = counts.to(at::kDouble).contiguous();
  at::Tensor table = new_table(counts, at::DimVector(counts.sizes().slice(0, counts.dim() - 1)),
                               bins + 1, at::kDouble);
  if (counts.numel() > 0) {
    backend.accumulate(values.const_data_ptr<double>(), counts.numel() / bins, bins,
                       table.data_ptr<double>());
  }
  return table;
}

void match_out(const at::Tensor& x, const at::Tensor& reference, const OptionalTensor& summary,
               int64_t form_number, at::OptionalIntArrayRef dim, std::optional<int64_t> bins,
               bool split, const OptionalTensor& mask, const OptionalTensor& reference_mask,
               std::optional<double> nodata, double strength, const at::Tensor& out) {
  if (x.is_neg() || reference.is_neg() || (summary && summary->is_neg()) || out.is_neg()) {
    const at::Tensor plain = out.resolve_neg();
    match_out(x.resolve_neg(), reference.resolve_neg(), summary ? summary->resolve_neg() : summary,
              form_number, dim, bins, split, mask, reference_mask, nodata, strength, plain);
    if (out.is_neg()) out.copy_(plain);
    return;
  }
  const Backend& backend = checked_backend(kMatch, "x", x);
  const SampleDims dims(kMatch, dim, x.dim());
  const Form form = checked_form(kMatch, form_number);
  check_beside(kMatch, "reference", reference, "x", x);
  TORCH_CHECK_VALUE(strength >= 0 && strength <= 1, kMatch, ": strength is ", strength,
                    ", but a value from 0 to 1 is expected");
  MatchArgs args{
      dims.samples("x", x, "mask", mask, nodata), {}, dims.view("out", out), split, strength};
  check_out(out, x);
  std::optional<BinRule> rule;
  if (bins) {
    rule = own_range(kMatch, *bins);
  } else if (is_byte(args.input.values.type) && !split && args.input.count >= kFewestForLevels) {
    rule = levels_of(args.input.values.type);
  }
  if (summary) check_prepared(reference, *summary, form);
  const at::DimVector reference_rows =
      summary ? at::DimVector(reference.sizes().slice(0, reference.dim() - 1))
              : dims.of_rows(reference.sizes());
  const Indexer reference_row_of = dims.broadcast_rows(dims.of_rows(x.sizes()), reference_rows);
  if (args.input.rows == 0) return;

  const c10::DeviceGuard device_guard(x.device());
  // The kernels can write over a sample once they have read it, but over nothing else.
  const at::Tensor source = out.is_alias_of(x) && !is_same_view(out, x) ? x.clone() : x;
  args.input.values = dims.view("x", source);
  const auto match_rows = [&](const at::Tensor& table, const at::Tensor& table_summary,
                              int64_t first, int64_t most) {
    if (args.input.count == 0) return;
    MatchArgs part = args;
    part.input = args.input.chunk(first, most);
    part.reference = {form,
                      table.scalar_type() == at::kDouble,
                      table.size(-1),
                      table.const_data_ptr(),
                      table_summary.const_data_ptr<double>(),
                      reference_row_of,
                      first};
    rule ? backend.match_by_bins(part, *rule) : backend.match_exactly(part);
  };
  if (summary) return match_rows(reference.contiguous(), summary->contiguous(), 0, kMaxCount);

  const Samples samples =
      dims.samples("reference", reference, "reference_mask", reference_mask, nodata);
  const Unprepared unprepared(kMatch, reference, samples, form, bins);
  // Short rows' tables would outweigh the rows themselves, so only some exist at a time.
  const bool in_chunks =
      form != Form::kSorted && samples.rows == args.input.rows && !out.is_alias_of(reference);
  const int64_t most = in_chunks ? unprepared.rows_in_chunk() : kMaxCount;
  for (int64_t first = 0; first < samples.rows; first += most) {
    const Samples part = samples.chunk(first, most);
    const auto [table, table_summary] = unprepared.prepare(part, {part.rows});
    match_rows(table, table_summary, first, most);
  }
}

at::Tensor match(const at::Tensor& x, const at::Tensor& reference, const OptionalTensor& summary,
                 int64_t form, at::OptionalIntArrayRef dim, std::optional<int64_t> bins, bool split,
                 const OptionalTensor& mask, const OptionalTensor& reference_mask,
                 std::optional<double> nodata, double strength) {
  // Checked first, so that a size past the limits is refused and not allocated.
  SampleDims(kMatch, dim, x.dim()).samples("x", x, "mask", std::nullopt, std::nullopt);
  at::Tensor out = at::empty_like(x);
  match_out(x, reference, summary, form, dim, bins, split, mask, reference_mask, nodata, strength,
            out);
  return out;
}

}  // namespace highway_ext::histogram
