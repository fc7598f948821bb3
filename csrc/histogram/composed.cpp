#include "histogram/composed.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/where.h>

#include <atomic>
#include <numeric>

#include "common/dispatch.h"
#include "histogram/elements.h"
#include "histogram/lookups.h"

namespace highway_ext::histogram {
namespace {

std::atomic<bool> composition_forced{false};

// Returns a contiguous copy of shape [rows..., samples].
at::Tensor by_row(const SampleDims& dims, const at::Tensor& tensor, at::ScalarType dtype) {
  at::DimVector all(tensor.dim());
  std::iota(all.begin(), all.end(), 0);
  at::DimVector order = dims.of_rows(all), shape = dims.of_rows(tensor.sizes());
  order.append(dims.of_samples(all));
  shape.push_back(-1);
  const at::Tensor permuted = tensor.permute(order);
  return tensor.new_empty(permuted.sizes(), dtype).copy_(permuted).view(shape);
}

// Writes `results` to the output. A kernel that has no reference does just that: it keeps what
// takes part out of the hole, and converts everything.
void store(const MatchArgs& args, const Samples& results, const at::Tensor& like) {
  const at::Tensor zeros = like.new_zeros({2});
  MatchArgs copy = args;
  copy.input = results;
  copy.reference = Prepared{zeros, zeros, Form::kSorted, Element::kFloat64}.described();
  copy.reference.rows = {1, {1}, {0}};
  copy.split = copy.refuses_nan = false;
  copy.keep_empty = true;
  copy.strength = 1;
  run_kernel(like.device(), BinnedMatchArgs{copy, own_range("match_histograms", 1)});
}

}  // namespace

void Composition::run(const MatchArgs& args, const Prepared& reference,
                      const std::function<void(const MatchArgs&)>& match) const {
  const at::Tensor values = by_row(dims, x.detach(), at::kDouble);
  const SampleDims last("match_histograms", at::IntArrayRef{-1}, values.dim());
  at::Tensor takes_part = (values == values) & (values != args.input.nodata);
  if (mask) takes_part = takes_part & by_row(dims, mask->expand(x.sizes()), at::kBool);

  at::Tensor matched;
  if (source) {
    const Element type = args.input.values.type;
    const Lookup from(*source, values.dim() - 1, is_integer(source->type) || is_integer(type));
    const Lookup to(reference, values.dim() - 1, args.reference.whole);
    const auto map = [&](const at::Tensor& points) {
      return to.values_at(from.ranks_of(points), from.count());
    };
    const auto [low, high] = integer_range(type);
    if (high - low < static_cast<double>(args.input.count)) {  // There are fewer levels.
      at::DimVector shape(values.sizes());
      shape.back() = -1;
      const at::Tensor levels = at::arange(low, high + 1, values.options()).expand(shape);
      matched = map(levels).gather(-1, (values - low).to(at::kLong));
    } else {
      matched = map(values);
    }
    const at::Tensor lacks = from.empty() | to.empty();
    if (!args.keep_empty) {
      at::_assert_async(~(lacks & takes_part).any(),
                        "match_histograms: every sample of source or of reference is masked, NaN "
                        "or nodata in a row where x has samples. Pass empty='keep' to leave such "
                        "rows as they are.");
    }
    if (args.refuses_nan) {
      at::_assert_async((values == values).all(),
                        "match_histograms: x holds NaN, which the result's dtype cannot hold. "
                        "Pass a nodata= to stand for it, or a floating dtype=.");
    }
    matched = at::where(lacks, values, matched);
  } else {
    matched = values.new_empty(values.sizes());
    MatchArgs plain = args;
    plain.output = last.view("out", matched);
    plain.adjusts = false;
    match(plain);
  }

  if (args.adjusts) {
    const at::Tensor share =
        strengths ? strengths->unsqueeze(-1) : values.new_full({1}, args.strength);
    matched = between(values, matched, share);
  }
  const at::Tensor results = at::where(takes_part, matched, values);
  store(args, last.samples("x", results, "mask", takes_part, {}), results);
}

void force_composition(bool forced) { composition_forced = forced; }
bool is_composition_forced() { return composition_forced; }

}  // namespace highway_ext::histogram
