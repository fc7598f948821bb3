#include "histogram/lookups.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/where.h>

#include <numeric>
#include <vector>

#include "histogram/arithmetic.h"

namespace highway_ext::histogram {
namespace {

at::Tensor as_double(const at::Tensor& tensor) { return tensor.to(at::kDouble); }

at::Tensor as_whole(const at::Tensor& tensor, int64_t most) {
  return tensor.nan_to_num(0).clamp(0, most).to(at::kLong);
}

at::Tensor half_way(const at::Tensor& from, const at::Tensor& to) { return to * 0.5 - from * 0.5; }

// Divides a * b, which int64 may not hold, by c. All three are below 2^32, and a is at most c.
std::pair<at::Tensor, at::Tensor> quotient_and_rest(const at::Tensor& a, const at::Tensor& b,
                                                    const at::Tensor& c) {
  constexpr int64_t kDigit = 1 << 16;
  const at::Tensor upper = a.div(kDigit, "floor") * b;
  const at::Tensor lower = upper % c * kDigit + a % kDigit * b;
  return {upper.div(c, "floor") * kDigit + lower.div(c, "floor"), lower % c};
}

}  // namespace

at::Tensor between(const at::Tensor& from, const at::Tensor& to, const at::Tensor& share) {
  const at::Tensor point = from + (to - from) * share;
  const at::Tensor careful =
      at::where((share <= 0) | ~from.isfinite(), from, from * (1 - share) + to * share);
  return at::where(share >= 1, to, at::where(point.isfinite(), point, careful));
}

Lookup::Lookup(const Prepared& prepared, int64_t row_dims, bool whole)
    : form_(prepared.form), whole_(whole), last_(prepared.table.size(-1) - 1) {
  const auto aligned = [&](const at::Tensor& tensor) {
    std::vector<int64_t> shape(row_dims + 1, 1);
    const int64_t kept = std::min(tensor.dim(), row_dims + 1);
    std::copy(tensor.sizes().end() - kept, tensor.sizes().end(), shape.end() - kept);
    return tensor.detach().view(shape);
  };
  table_ = as_double(aligned(prepared.table)).nan_to_num(kInfinity, kInfinity, -kInfinity);
  low_ = aligned(prepared.summary).narrow(-1, 0, 1);
  high_ = aligned(prepared.summary).narrow(-1, 1, 1);
  total_ = form_ == Form::kSorted ? low_ : table_.narrow(-1, last_, 1);
  bins_ = table_.new_full({1}, last_);
}

at::Tensor Lookup::empty() const { return ~(total_ > 0); }

at::Tensor Lookup::count() const {
  if (form_ != Form::kBinned) return as_whole(total_, kMaxCount).clamp_min(1);
  const at::Tensor most = total_.new_full({1}, kMaxCount);
  const at::Tensor scales = (total_ == total_.floor()) & (total_ <= most);
  return as_whole(at::where(scales, total_ * (most / total_).floor(), most), kMaxCount)
      .clamp_min(1);
}

at::Tensor Lookup::entries(const at::Tensor& indices) const {
  at::DimVector shape(indices.sizes());
  shape.back() = -1;
  return table_.expand(shape).gather(-1, indices.clamp(0, last_));
}

// The rows that share a row of the table are searched as one, so that the table is not copied.
at::Tensor Lookup::search(const at::Tensor& values, bool right) const {
  at::DimVector order(values.dim()), back(values.dim());
  std::iota(order.begin(), order.end(), 0);
  std::stable_partition(order.begin(), order.end() - 1,
                        [&](int64_t dim) { return table_.size(dim) > 1; });
  for (int64_t dim = 0; dim < values.dim(); ++dim) back[order[dim]] = dim;
  const at::Tensor rows = table_.view({-1, last_ + 1}), permuted = values.permute(order);
  const at::Tensor found = at::searchsorted(rows, permuted.contiguous().view({rows.size(0), -1}),
                                            /*out_int32=*/false, right);
  return found.view(permuted.sizes()).permute(back);
}

at::Tensor Lookup::sample(const at::Tensor& indices) const {
  if (form_ == Form::kSorted) return entries(indices);
  return low_ + search(as_double(indices), /*right=*/true).clamp_max(last_);
}

at::Tensor Lookup::samples_up_to(const at::Tensor& values) const {
  if (form_ == Form::kSorted) return search(values, /*right=*/true).minimum(count());
  const at::Tensor level = values - low_;
  return as_whole(entries(as_whole(level, last_)), kMaxCount) * (level >= 0);
}

at::Tensor Lookup::ranks_of(const at::Tensor& values) const {
  if (form_ == Form::kBinned) {
    const at::Tensor ranks = (counted_up_to(values) / total_ * count()).round();
    return as_whole(ranks, kMaxCount).minimum(count());
  }
  const at::Tensor lowest = sample(total_.new_zeros(total_.sizes(), at::kLong));
  return samples_up_to(values.maximum(lowest));
}

at::Tensor Lookup::values_at(const at::Tensor& ranks, const at::Tensor& count) const {
  return form_ == Form::kBinned ? among_bins(ranks, count) : among_distinct_values(ranks, count);
}

at::Tensor Lookup::among_distinct_values(const at::Tensor& ranks, const at::Tensor& count) const {
  const at::Tensor total = this->count();
  const auto [reached, rest] = quotient_and_rest(ranks, total, count);
  const at::Tensor value = sample(at::where(rest == 0, reached - 1, reached).clamp_min(0));
  const at::Tensor run_end = samples_up_to(value);
  const at::Tensor run_start =
      form_ == Form::kSorted ? search(value, /*right=*/false) : samples_up_to(value - 1);

  const at::Tensor previous = sample(run_start - 1);
  const at::Tensor start = as_double(run_start) / total;
  const at::Tensor width = as_double(run_end) / total - start;
  const at::Tensor into = as_double(ranks) / count - start;
  const at::Tensor point = (value - previous) / width * into + previous;
  const at::Tensor inside =
      at::where(point.isfinite(), point.minimum(value), between(previous, value, into / width));
  return at::where((run_start == 0) | ((rest == 0) & (reached == run_end)), value, inside);
}

at::Tensor Lookup::counted_up_to(const at::Tensor& values) const {
  const at::Tensor width = high_ - low_, value = values.clamp(low_, high_);
  const at::Tensor whole = width.isfinite() & whole_;
  const at::Tensor place = at::where(whole, (value.floor().maximum(low_) - low_) * bins_ / width,
                                     half_way(low_, value) / half_way(low_, high_) * bins_);
  const at::Tensor edge = as_whole(place, last_ - 1), bin = as_double(edge);

  at::Tensor share = place - bin;
  if (whole_) {
    const at::Tensor least = at::where(table_.narrow(-1, 0, 1) > 0, low_ + 1, low_);
    const at::Tensor first = (low_ + width * bin / bins_).ceil().maximum(least);
    const at::Tensor end = at::where((edge == last_ - 1) & (width != bins_), high_.floor() + 1,
                                     (low_ + width * (bin + 1) / bins_).ceil());
    share = at::where(whole, (value.floor() + 1 - first) / (end - first).clamp_min(1), share);
  }
  const at::Tensor below = entries(edge);
  return at::where(place >= 0, below + (entries(edge + 1) - below) * share.clamp(0, 1), total_);
}

at::Tensor Lookup::among_bins(const at::Tensor& ranks, const at::Tensor& count) const {
  const at::Tensor target = as_double(ranks) / count * total_;
  const at::Tensor least = (target * (1 - 0x1p-40)).clamp_min(0x1p-1074);
  const at::Tensor edge = search(least, /*right=*/false).clamp_max(last_);
  const at::Tensor below = entries(edge - 1), bin = as_double(edge - 1);
  const at::Tensor share = (target - below) / (entries(edge) - below);
  at::Tensor value = between(low_, high_, (bin + at::where(share < 1, share, 1.0)) / bins_);

  if (whole_) {
    const at::Tensor base = low_.floor(), width = high_ - low_;
    const auto first_from = [&](const at::Tensor& at) {
      return base + (low_ - base + width * at / bins_).ceil();
    };
    const at::Tensor first = first_from(bin);
    const at::Tensor last =
        at::where((edge == last_) & (width != bins_), high_.floor(), first_from(bin + 1) - 1);
    value = at::where(first <= last, value.clamp(first, last), value);
  }
  return at::where(edge == 0, low_, value);
}

}  // namespace highway_ext::histogram
