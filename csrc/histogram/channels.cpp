#include "histogram/channels.h"

#include <ATen/ops/arange.h>
#include <c10/core/InferenceMode.h>

#include <numeric>

#include "common/checks.h"
#include "histogram/args.h"
#include "histogram/ops.h"
#include "histogram/references.h"

namespace highway_ext::histogram {
namespace {

// The result is detached, since scripts pass tensors that require gradients and expect no history.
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
  return std::get<0>(
             count(channels, std::nullopt, sample_dims(channels), bins, std::nullopt, std::nullopt))
      .to(at::kFloat);
}

void match_channels(const at::Tensor& features, const at::Tensor& counts) {
  check_float("matchHistogram", "features", features);
  TORCH_CHECK(!features.is_inference() || c10::InferenceMode::is_enabled(),
              "matchHistogram: features is an inference tensor, which can be written only in "
              "inference mode");
  const at::Tensor channels = by_channel(features);
  TORCH_CHECK_VALUE(
      counts.dim() == 1 ||
          (counts.dim() == 2 && (counts.size(0) == channels.size(0) || counts.size(0) == 1)),
      "matchHistogram: histogram has shape ", counts.sizes(), ", but [", channels.size(0),
      ", bins] is expected");
  const at::Tensor table = running_sums(counts.detach().to(features.device()));
  at::DimVector summary_shape(table.sizes());
  summary_shape.back() = 2;
  const at::Tensor zero_to_one = at::arange(2, table.options()).expand(summary_shape);

  match_out(channels, table, zero_to_one, static_cast<int>(Form::kSteps), at::kDouble,
            static_cast<int>(Screening::kScreened), sample_dims(channels), /*bins=*/std::nullopt,
            /*split=*/true, /*mask=*/std::nullopt, /*reference_mask=*/std::nullopt,
            /*nodata=*/std::nullopt, /*strength=*/1, /*keep_empty=*/true, channels);
  if (!features.is_inference()) features.unsafeGetTensorImpl()->bump_version();
}

}  // namespace highway_ext::histogram
