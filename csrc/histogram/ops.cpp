#include "histogram/ops.h"

#include <ATen/DeviceGuard.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/stack.h>
#include <c10/core/InferenceMode.h>

#include <cmath>

#include "common/checks.h"
#include "common/dispatch.h"
#include "common/upload.h"
#include "histogram/elements.h"
#include "histogram/layout.h"
#include "histogram/quantiles.h"
#include "histogram/references.h"
#include "histogram/values.h"

namespace highway_ext::histogram {
namespace {

constexpr const char* kMatch = "match_histograms";

void check_out(const at::Tensor& out, const at::Tensor& x) {
  check_same_device(kMatch, "out", out, "x", x);
  check_shape(kMatch, "out", out, x.sizes());
  TORCH_CHECK_VALUE(at::has_internal_overlap(out) != at::MemOverlap::Yes, kMatch,
                    ": out has strides ", out.strides(), ", but its elements must not overlap");
  TORCH_CHECK(!out.is_inference() || c10::InferenceMode::is_enabled(), kMatch,
              ": out is an inference tensor, which can be written only in inference mode");
}

bool is_same_view(const at::Tensor& a, const at::Tensor& b) {
  return a.const_data_ptr() == b.const_data_ptr() && a.strides() == b.strides() &&
         a.itemsize() == b.itemsize();
}

OptionalTensor apart_from(const at::Tensor& out, const OptionalTensor& mask) {
  return mask && mask->has_storage() && out.is_alias_of(*mask) ? mask->clone() : mask;
}

at::IntArrayRef rows_of_table(const at::Tensor& table) {
  return table.sizes().slice(0, table.dim() - 1);
}

void check_counts_shape(const at::Tensor& counts) {
  check_device("Histogram", "counts", counts);
  TORCH_CHECK_VALUE(counts.dim() >= 1,
                    "Histogram: counts is a scalar, but [..., bins] is expected");
  checked_bins("Histogram", counts.size(-1));
}

Screening checked_screening(const char* name, int64_t screening) {
  constexpr auto kLast = static_cast<int>(Screening::kUnscreened);
  return static_cast<Screening>(checked_within(kMatch, name, screening, 0, kLast));
}

void check_readable(const Prepared& prepared, const at::Tensor& x) {
  if (!(prepared.form == Form::kBinned && prepared.table.is_cpu())) {
    check_same_device(kMatch, prepared.name, prepared.table, "x", x);
  }
}

// Samples of another dtype are mostly on another scale, where all of x would go to one end. Counts
// that a caller gave have no dtype of their own, and are recorded as float64.
void check_source_dtype(const Prepared& source, at::ScalarType dtype, const at::Tensor& x) {
  const bool floating = !is_integer(source.type) && x.is_floating_point();
  const bool given = source.form == Form::kBinned && dtype == at::kDouble;
  TORCH_CHECK_TYPE(dtype == x.scalar_type() || floating || given, kMatch,
                   ": source was made from samples of dtype ", name_of(dtype), ", but x's ",
                   name_of(x.scalar_type()), " is expected");
}

// Returns a contiguous double for each row, on the device of x.
at::Tensor checked_strengths(const at::Tensor& strengths, const at::Tensor& x,
                             const SampleDims& dims) {
  check_dense(kMatch, "strength", strengths);
  if (!strengths.is_cpu()) check_same_device(kMatch, "strength", strengths, "x", x);
  check_dtype(kMatch, "strength", strengths, !strengths.is_complex(), "a real one");
  const at::DimVector rows = dims.of_rows(x.sizes());
  // It may have kept the samples' dimensions, as a reduction with keepdim does.
  const bool kept = strengths.dim() > static_cast<int64_t>(rows.size()) &&
                    strengths.dim() <= x.dim() &&
                    all_within(dims.of_samples(strengths.sizes()), 1, 1);
  const at::DimVector shape =
      kept ? dims.of_rows(strengths.sizes()) : at::DimVector(strengths.sizes());
  TORCH_CHECK_VALUE(at::is_expandable_to(shape, rows), kMatch, ": strength has shape ",
                    strengths.sizes(), ", but one that broadcasts to the rows' ",
                    at::IntArrayRef(rows), " is expected");
  // A copy, since `out` may be the same memory.
  at::Tensor values = strengths.new_empty(strengths.sizes(), at::kDouble).copy_(strengths.detach());
  check_strengths(values);
  if (values.device() != x.device() && values.numel() > 0) values = upload(values, x.device());
  return values.view(shape).expand(rows).contiguous();
}

// From this many samples on, counting a row of up to 16 bits is quicker than ranking it.
int64_t fewest_to_count(const Samples& samples, at::Device device) {
  if (is_byte(samples.values.type)) return kFewestForLevels;
  return device.is_cpu() ? 1 << 14 : 1 << 16;
}

// One call's checked arguments, for whichever kind of reference it has.
struct Matching {
  at::Device device;
  MatchArgs args;               // of which the reference has only its `rows`
  std::optional<BinRule> bins;  // for the input, unless the match is exact

  void check_table(const Prepared& prepared, const Indexer& rows, Element output,
                   std::optional<double> nodata, Screening screening) const {
    prepared.check_suits(kMatch, output, nodata, screening);
    if (!device.is_cpu() || args.keep_empty) return;
    const Reference described = prepared.described();
    check_no_row_lacks(prepared.name, args.input, rows, prepared.rows(),
                       [&](int64_t row) { return Quantiles(described, row).empty(); });
  }

  void to_prepared(const Prepared& reference, std::optional<double> nodata,
                   Screening screening) const {
    check_table(reference, args.reference.rows, args.output.type, nodata, screening);
    run(reference.on(device), 0, kMaxCount);
  }

  // Only `most` rows' tables exist at a time.
  void to_samples(const Unprepared& reference, const Samples& samples, const at::DimVector& rows,
                  int64_t most) const {
    if (device.is_cpu() && !args.keep_empty) {
      check_no_row_lacks("reference", args.input, args.reference.rows, samples.rows,
                         [&](int64_t row) { return !cpu::any_takes_part(samples, row); });
    }
    const auto pass = [&](bool checks, bool matches) {
      for (int64_t first = 0; first < samples.rows; first += most) {
        const Samples part = samples.chunk(first, most);
        const Prepared prepared =
            reference.prepare(part, part.rows == samples.rows ? rows : at::DimVector{part.rows});
        if (checks) prepared.check_suits(kMatch, args.output.type, {}, Screening::kScreened);
        if (matches) run(prepared, first, most);
      }
    };
    // Nothing is written until every chunk has been checked.
    const bool checks = may_flatten(samples.values.type, args.output.type);
    const bool ahead = checks && samples.rows > most;
    if (ahead) pass(/*checks=*/true, /*matches=*/false);
    pass(checks && !ahead, /*matches=*/true);
  }

  void run(const Prepared& reference, int64_t first, int64_t most) const {
    if (args.input.count == 0) return;
    MatchArgs part = args;
    part.input = args.input.chunk(first, most);
    part.reference = reference.described();
    part.reference.rows = args.reference.rows;
    part.reference.first_row = first;
    // Otherwise, rounding to an integer output could take a result out of its bin.
    part.reference.whole |= is_integer(args.output.type);
    if (bins) return run_kernel(device, BinnedMatchArgs{part, *bins});
    counts() ? run_kernel(device, LevelMatchArgs{part}) : run_kernel(device, part);
  }

  bool counts() const {
    return args.truncates || (!bins && bytes_in(args.input.values.type) <= 2 && !args.split &&
                              args.input.count >= fewest_to_count(args.input, device));
  }
};

}  // namespace

std::tuple<at::Tensor, at::Tensor> count(const at::Tensor& x, const OptionalTensor& mask,
                                         at::OptionalIntArrayRef dim, int64_t bins,
                                         std::optional<at::ArrayRef<double>> range,
                                         std::optional<double> nodata) {
  check_device("histogram", "x", x);
  const SampleDims dims("histogram", dim, x.dim());
  const Samples samples = dims.samples("x", x, "mask", mask, nodata);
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
    check_samples("histogram", "x", samples, x.device());
    const Tally tally{.counts = counts.data_ptr<int64_t>(), .summary = summary.data_ptr<double>()};
    run_kernel(x.device(), CountArgs{samples, rule, tally});
  } else {
    counts.zero_();
    summary.fill_(rule.low).select(-1, 1).fill_(rule.high);
  }
  return {counts, summary};
}

std::tuple<at::Tensor, at::Tensor> prepare(const at::Tensor& reference, const OptionalTensor& mask,
                                           at::OptionalIntArrayRef dim, int64_t form,
                                           std::optional<int64_t> bins,
                                           std::optional<double> nodata) {
  constexpr const char* kCaller = "prepare_reference";
  check_device(kCaller, "reference", reference);
  const SampleDims dims(kCaller, dim, reference.dim());
  const Samples samples = dims.samples("reference", reference, "mask", mask, nodata);
  const c10::DeviceGuard device_guard(reference.device());
  const Unprepared unprepared(kCaller, reference, samples, checked_form(kCaller, form), bins);
  const Prepared prepared = unprepared.prepare(samples, dims.of_rows(reference.sizes()));
  return {prepared.table, prepared.summary};
}

std::tuple<at::Tensor, at::Tensor> accumulate(const at::Tensor& counts, const at::Tensor& low,
                                              const at::Tensor& high) {
  check_counts_shape(counts);
  const auto as_doubles = [&](const char* name, const at::Tensor& tensor, at::IntArrayRef shape) {
    check_dense("Histogram", name, tensor);
    check_same_device("Histogram", name, tensor, "counts", counts);
    check_shape("Histogram", name, tensor, shape);
    check_dtype("Histogram", name, tensor, !tensor.is_complex(), "a real one");
    return tensor.detach().to(at::kDouble);
  };
  const c10::DeviceGuard device_guard(counts.device());
  const at::Tensor values = as_doubles("counts", counts, counts.sizes()).contiguous();
  const at::IntArrayRef rows = rows_of_table(counts);
  const at::Tensor summary =
      at::stack({as_doubles("low", low, rows), as_doubles("high", high, rows)}, -1).contiguous();
  check_counts(values, summary);
  return {running_sums(values), summary};
}

at::Tensor running_sums(const at::Tensor& counts) {
  check_counts_shape(counts);
  const int64_t bins = counts.size(-1);
  const c10::DeviceGuard device_guard(counts.device());
  const at::Tensor values = counts.to(at::kDouble).contiguous();
  at::Tensor table = new_table(counts, at::DimVector(rows_of_table(counts)), bins + 1, at::kDouble);
  if (counts.numel() > 0) {
    run_kernel(counts.device(), AccumulateArgs{.counts = values.const_data_ptr<double>(),
                                               .rows = counts.numel() / bins,
                                               .bins = bins,
                                               .cumulative = table.data_ptr<double>()});
  }
  return table;
}

void match_out(const at::Tensor& x, const at::Tensor& reference, const OptionalTensor& summary,
               int64_t form_number, at::ScalarType sample_dtype, int64_t screening,
               at::OptionalIntArrayRef dim, std::optional<int64_t> bins, bool split,
               const OptionalTensor& mask, const OptionalTensor& reference_mask,
               std::optional<double> nodata, double strength, bool keep_empty,
               const at::Tensor& out, const OptionalTensor& strengths, const OptionalTensor& source,
               const OptionalTensor& source_summary, int64_t source_form,
               std::optional<at::ScalarType> source_dtype, int64_t source_screening,
               bool truncate) {
  const auto is_neg = [](const OptionalTensor& tensor) { return tensor && tensor->is_neg(); };
  if (x.is_neg() || reference.is_neg() || is_neg(summary) || out.is_neg() || is_neg(source) ||
      is_neg(source_summary)) {
    const auto resolved = [](const OptionalTensor& tensor) {
      return tensor ? tensor->resolve_neg() : tensor;
    };
    const at::Tensor plain = out.resolve_neg();
    match_out(x.resolve_neg(), reference.resolve_neg(), resolved(summary), form_number,
              sample_dtype, screening, dim, bins, split, mask, reference_mask, nodata, strength,
              keep_empty, plain, strengths, resolved(source), resolved(source_summary), source_form,
              source_dtype, source_screening, truncate);
    if (out.is_neg()) out.copy_(plain);
    return;
  }
  check_device(kMatch, "x", x);
  const SampleDims dims(kMatch, dim, x.dim());
  Form form = checked_form(kMatch, form_number);
  const Screening screened = checked_screening("screening", screening);
  if (!(summary && form == Form::kBinned && reference.is_cpu())) {
    check_same_device(kMatch, "reference", reference, "x", x);
  }
  TORCH_CHECK_VALUE(strength >= 0 && strength <= 1, kMatch, ": strength is ", strength,
                    ", but a value from 0 to 1 is expected");
  TORCH_CHECK_VALUE(!source || !split, kMatch,
                    ": ties is 'split', but 'keep' is expected with a source, which gives equal "
                    "values one quantile");
  Matching matching{x.device(), {}, {}};
  MatchArgs& args = matching.args;
  args.input = dims.samples("x", x, "mask", mask, nodata);
  args.output = dims.view("out", out);
  check_out(out, x);
  args.split = split;
  args.keep_empty = keep_empty;
  args.strength = strength;
  args.hole = hole_for(nodata, args.output.type);
  args.refuses_nan = !is_integer(args.input.values.type) && is_integer(args.output.type) &&
                     std::isnan(args.hole.nodata);
  args.adjusts = strength < 1 || strengths || !std::isnan(args.hole.nodata);
  TORCH_CHECK_VALUE(std::isnan(args.input.nodata) || !std::isnan(args.hole.nodata), kMatch,
                    ": nodata is ", args.input.nodata, ", but a value that the result's dtype, ",
                    name_of(out.scalar_type()), ", can hold is expected");
  if (bins) matching.bins = own_range(kMatch, *bins);
  if (source) matching.bins.reset();
  args.truncates = truncate;
  TORCH_CHECK_VALUE(!truncate || (x.is_cpu() && x.itemsize() <= 2 && !bins && !split && !nodata &&
                                  out.itemsize() <= 2 && is_integer(args.output.type)),
                    kMatch,
                    ": truncate is for exact matching on the CPU, to integers of up to 16 bits");

  const c10::DeviceGuard device_guard(x.device());
  std::optional<Prepared> prepared;
  if (summary) {
    prepared = Prepared::checked(kMatch, reference, *summary, form_number, sample_dtype);
    check_readable(*prepared, x);
  }
  const at::DimVector rows = dims.of_rows(x.sizes());
  const at::DimVector reference_rows =
      summary ? at::DimVector(rows_of_table(reference)) : dims.of_rows(reference.sizes());
  args.reference.rows = dims.broadcast_rows(rows, "reference", reference_rows);
  std::optional<Prepared> quantiles;
  Indexer source_rows{};
  if (source) {
    TORCH_CHECK_VALUE(source_summary && source_dtype, kMatch,
                      ": source lacks its summary or its dtype");
    quantiles =
        Prepared::checked(kMatch, *source, *source_summary, source_form, *source_dtype, "source");
    check_readable(*quantiles, x);
    check_source_dtype(*quantiles, *source_dtype, x);
    source_rows = dims.broadcast_rows(rows, "source", rows_of_table(*source));
  }
  const OptionalTensor shares = strengths ? checked_strengths(*strengths, x, dims) : strengths;
  if (args.input.rows == 0) return;

  // The kernels can write over a sample once they have read it, but over nothing else.
  const at::Tensor input = out.is_alias_of(x) && !is_same_view(out, x) ? x.clone() : x;
  const OptionalTensor input_mask = apart_from(out, mask);
  if (mask || !input.is_same(x)) args.input = dims.samples("x", input, "mask", input_mask, nodata);
  check_samples(kMatch, "x", args.input, x.device());
  if (args.refuses_nan) check_holds_no_nan(args.input, out.scalar_type(), x.device());
  if (quantiles) {
    matching.check_table(*quantiles, source_rows, Element::kFloat64, nodata,
                         checked_screening("source_screening", source_screening));
    quantiles = quantiles->on(x.device());
    args.source = quantiles->described();
    args.source.rows = source_rows;
    args.source.whole |= is_integer(args.input.values.type);
  }
  if (shares) args.strengths = shares->const_data_ptr<double>();
  if (prepared) return matching.to_prepared(*prepared, nodata, screened);

  const OptionalTensor own_mask = apart_from(out, reference_mask);
  const Samples samples = dims.samples("reference", reference, "reference_mask", own_mask, nodata);
  if (samples.count == 0 && (keep_empty || args.input.count == 0)) {
    const at::Tensor zeros = new_table(x, reference_rows, 2, at::kDouble).zero_();
    return matching.run({zeros, zeros, Form::kSorted, samples.values.type}, 0, kMaxCount);
  }
  // A GPU that ranks x reads a sorted table more quickly than it searches one of counts.
  const bool has_levels = reference.itemsize() == 2 && (x.is_cpu() || matching.counts());
  if (form == Form::kSorted && has_levels &&
      samples.count >= fewest_to_count(samples, x.device())) {
    form = Form::kLevels;
  }
  const Unprepared unprepared(kMatch, reference, samples, form, bins);
  // Short rows' tables would outweigh the rows themselves, so only some exist at a time.
  const bool in_chunks =
      form != Form::kSorted && samples.rows == args.input.rows && !out.is_alias_of(reference);
  matching.to_samples(
      unprepared, samples, reference_rows,
      in_chunks ? args.input.in_whole_panels(unprepared.rows_in_chunk()) : kMaxCount);
}

at::Tensor match(const at::Tensor& x, const at::Tensor& reference, const OptionalTensor& summary,
                 int64_t form, at::ScalarType sample_dtype, int64_t screening,
                 at::OptionalIntArrayRef dim, std::optional<int64_t> bins, bool split,
                 const OptionalTensor& mask, const OptionalTensor& reference_mask,
                 std::optional<double> nodata, double strength, bool keep_empty,
                 std::optional<at::ScalarType> dtype, const OptionalTensor& strengths,
                 const OptionalTensor& source, const OptionalTensor& source_summary,
                 int64_t source_form, std::optional<at::ScalarType> source_dtype,
                 int64_t source_screening) {
  // Checked first, so that a size past the limits is refused and not allocated.
  check_dense(kMatch, "x", x);
  element_of(kMatch, "x", "'s dtype", x.scalar_type());
  if (x.numel() > kMaxCount) SampleDims(kMatch, dim, x.dim()).samples("x", x, "mask", {}, {});
  if (dtype) element_of(kMatch, "dtype", "", *dtype);
  at::Tensor out = at::empty_like(x, at::TensorOptions().dtype(dtype));
  match_out(x, reference, summary, form, sample_dtype, screening, dim, bins, split, mask,
            reference_mask, nodata, strength, keep_empty, out, strengths, source, source_summary,
            source_form, source_dtype, source_screening);
  return out;
}

}  // namespace highway_ext::histogram
