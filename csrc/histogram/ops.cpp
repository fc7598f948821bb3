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

// One call's checked arguments, for whichever kind of reference it has.
struct Matching {
  at::Device device;
  MatchArgs args;               // of which the reference has only its `rows`
  std::optional<BinRule> rule;  // for the input, unless it is ranked

  void to_prepared(Prepared reference, std::optional<double> nodata, Screening screening) const {
    reference.check_suits(kMatch, args.output.type, nodata, screening);
    if (device.is_cpu() && !args.keep_empty) {
      const Reference described = reference.described();
      check_no_row_lacks_reference(args, reference.rows(),
                                   [&](int64_t row) { return Quantiles(described, row).empty(); });
    }
    if (reference.table.device() != device) {
      reference.table = upload(reference.table, device);
      reference.summary = upload(reference.summary, device);
    }
    run(reference, 0, kMaxCount);
  }

  // Only `most` rows' tables exist at a time.
  void to_samples(const Unprepared& reference, const Samples& samples, int64_t most) const {
    if (device.is_cpu() && !args.keep_empty) {
      check_no_row_lacks_reference(args, samples.rows,
                                   [&](int64_t row) { return !cpu::any_takes_part(samples, row); });
    }
    const auto pass = [&](bool checks, bool matches) {
      for (int64_t first = 0; first < samples.rows; first += most) {
        const Samples part = samples.chunk(first, most);
        const Prepared prepared = reference.prepare(part, {part.rows});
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
    rule ? run_kernel(device, BinnedMatchArgs{part, *rule}) : run_kernel(device, part);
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
               const at::Tensor& out) {
  if (x.is_neg() || reference.is_neg() || (summary && summary->is_neg()) || out.is_neg()) {
    const at::Tensor plain = out.resolve_neg();
    match_out(x.resolve_neg(), reference.resolve_neg(), summary ? summary->resolve_neg() : summary,
              form_number, sample_dtype, screening, dim, bins, split, mask, reference_mask, nodata,
              strength, keep_empty, plain);
    if (out.is_neg()) out.copy_(plain);
    return;
  }
  check_device(kMatch, "x", x);
  const SampleDims dims(kMatch, dim, x.dim());
  const Form form = checked_form(kMatch, form_number);
  checked_within(kMatch, "screening", screening, 0, static_cast<int>(Screening::kUnscreened));
  if (!(summary && form == Form::kBinned && reference.is_cpu())) {
    check_same_device(kMatch, "reference", reference, "x", x);
  }
  TORCH_CHECK_VALUE(strength >= 0 && strength <= 1, kMatch, ": strength is ", strength,
                    ", but a value from 0 to 1 is expected");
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
  args.adjusts = strength < 1 || !std::isnan(args.hole.nodata);
  TORCH_CHECK_VALUE(std::isnan(args.input.nodata) || !std::isnan(args.hole.nodata), kMatch,
                    ": nodata is ", args.input.nodata, ", but a value that the result's dtype, ",
                    name_of(out.scalar_type()), ", can hold is expected");
  if (bins) {
    matching.rule = own_range(kMatch, *bins);
  } else if (is_byte(args.input.values.type) && !split && args.input.count >= kFewestForLevels) {
    matching.rule = levels_of(args.input.values.type);
  }

  const c10::DeviceGuard device_guard(x.device());
  std::optional<Prepared> prepared;
  if (summary) prepared = Prepared::checked(kMatch, reference, *summary, form_number, sample_dtype);
  const at::DimVector reference_rows =
      summary ? at::DimVector(rows_of_table(reference)) : dims.of_rows(reference.sizes());
  args.reference.rows = dims.broadcast_rows(dims.of_rows(x.sizes()), reference_rows);
  if (args.input.rows == 0) return;

  // The kernels can write over a sample once they have read it, but over nothing else.
  const at::Tensor source = out.is_alias_of(x) && !is_same_view(out, x) ? x.clone() : x;
  const OptionalTensor source_mask = apart_from(out, mask);
  if (mask || !source.is_same(x))
    args.input = dims.samples("x", source, "mask", source_mask, nodata);
  check_samples(kMatch, "x", args.input, x.device());
  if (args.refuses_nan) check_holds_no_nan(args.input, out.scalar_type(), x.device());
  if (prepared) {
    return matching.to_prepared(std::move(*prepared), nodata, static_cast<Screening>(screening));
  }

  const OptionalTensor own_mask = apart_from(out, reference_mask);
  const Samples samples = dims.samples("reference", reference, "reference_mask", own_mask, nodata);
  if (samples.count == 0 && (keep_empty || args.input.count == 0)) {
    const at::Tensor zeros = new_table(x, {samples.rows}, 2, at::kDouble).zero_();
    return matching.run({zeros, zeros, Form::kSorted, samples.values.type}, 0, kMaxCount);
  }
  const Unprepared unprepared(kMatch, reference, samples, form, bins);
  // Short rows' tables would outweigh the rows themselves, so only some exist at a time.
  const bool in_chunks =
      form != Form::kSorted && samples.rows == args.input.rows && !out.is_alias_of(reference);
  matching.to_samples(unprepared, samples, in_chunks ? unprepared.rows_in_chunk() : kMaxCount);
}

at::Tensor match(const at::Tensor& x, const at::Tensor& reference, const OptionalTensor& summary,
                 int64_t form, at::ScalarType sample_dtype, int64_t screening,
                 at::OptionalIntArrayRef dim, std::optional<int64_t> bins, bool split,
                 const OptionalTensor& mask, const OptionalTensor& reference_mask,
                 std::optional<double> nodata, double strength, bool keep_empty,
                 std::optional<at::ScalarType> dtype) {
  // Checked first, so that a size past the limits is refused and not allocated.
  check_dense(kMatch, "x", x);
  element_of(kMatch, "x", "'s dtype", x.scalar_type());
  if (x.numel() > kMaxCount) SampleDims(kMatch, dim, x.dim()).samples("x", x, "mask", {}, {});
  if (dtype) element_of(kMatch, "dtype", "", *dtype);
  at::Tensor out = at::empty_like(x, at::TensorOptions().dtype(dtype));
  match_out(x, reference, summary, form, sample_dtype, screening, dim, bins, split, mask,
            reference_mask, nodata, strength, keep_empty, out);
  return out;
}

}  // namespace highway_ext::histogram
