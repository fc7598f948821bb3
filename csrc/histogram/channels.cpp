#include "histogram/channels.h"

#include <ATen/ops/arange.h>

#include <numeric>

#include "common/checks.h"
#include "histogram/args.h"
#include "histogram/ops.h"

namespace highway_ext::histogram {
namespace {

// Detached, since scripts pass tensors that require gradients and expect no history.
at::Tensor by_channel(const at::Tensor& tensor) {
  const at::Tensor plain = tensor.detach();
  return tensor.dim() >= 2 ? plain : plain.dim() == 1 ? plain.unsqueeze(0) : plain.view({1, 1});
}

at::DimVector sample_dims(const at::Tensor& channels) {
  at::DimVector dims(channels.dim() - 1);
  std::iota(dims.begin(), dims.end(), 1);
  return dims;
}

}  // namespace

at::Tensor count_channels(const at::Tensor& tensor, int64_t bins) {
  const at::Tensor channels = by_channel(tensor).resolve_neg();
  return std::get<0>(count(channels, std::nullopt, sample_dims(channels), bins, std::nullopt))
      .to(at::kFloat);
}

void match_channels(const at::Tensor& features, const at::Tensor& counts) {
  check_float("matchHistogram", "features", features);
  const at::Tensor channels = by_channel(features);
  TORCH_CHECK_VALUE(
      counts.dim() == 1 ||
          (counts.dim() == 2 && (counts.size(0) == channels.size(0) || counts.size(0) == 1)),
      "matchHistogram: histogram has shape ", counts.sizes(), ", but [", channels.size(0),
      ", bins] is expected");
  const at::Tensor table = accumulate(counts.detach().to(features.device()));
  at::DimVector summary_shape(table.sizes());
  summary_shape.back() = 2;
  const at::Tensor zero_to_one = at::arange(2, table.options()).expand(summary_shape);

  match_out(channels, table, zero_to_one, static_cast<int>(Form::kSteps), sample_dims(channels),
            std::nullopt, /*split=*/true, std::nullopt, std::nullopt, std::nullopt, 1, channels);
  if (!features.is_inference()) features.unsafeGetTensorImpl()->bump_version();
}

}  // namespace highway_ext::histogram
