#include "faults/ops.h"

#include <set>

#include "common/checks.h"
#include "common/tensors.h"
#include "conv/ops.h"
#include "faults/apply.h"

namespace highway_ext::faults {
namespace {

// A convolution's faults, sorted by when they are applied.
struct Schedule {
  Faults input, weight, bias;  // applied to copies, before the convolution
  Faults replayed;
  Faults output;
};

std::array<int64_t, 5> value_named_by(const Row& row) {
  const auto& at = row.index;
  if (row.where() == Site::kBias) return {row.site, at[0]};
  return {row.site, at[0], at[1], at[2], at[3]};
}

Schedule schedule_of(const Table& table, const at::Tensor& input, const at::Tensor& weight,
                     const at::Tensor& bias, const conv::Geometry& geometry) {
  const at::IntArrayRef output = C10_AS_INTARRAYREF_SLOW(geometry.output_shape);
  const at::IntArrayRef pixel = output.slice(output.size() - 3);
  const int64_t images = geometry.batched ? output[0] : 1, steps = weight.numel() / weight.size(0);
  const at::ScalarType format = input.scalar_type();
  const at::ScalarType sum_format = format == at::kDouble ? at::kDouble : at::kFloat;
  const Space spaces[]{{weight.sizes(), images, 0, format},
                       {weight.sizes().slice(0, 1), images, 0, format},
                       {input.sizes().slice(input.dim() - 3), images, 0, format},
                       {pixel, images, 0, format},
                       {pixel, images, steps, sum_format},
                       {pixel, images, steps, format},
                       {pixel, images, steps, format}};

  Faults faults;
  faults.reserve(table.rows().size());
  for (const Row& row : table.rows()) {
    TORCH_CHECK_VALUE(row.where() != Site::kBias || bias.defined(), table.about(row), "index is [",
                      row.index[0], "], but there is no bias");
    faults.push_back(table.checked(faults.size(), spaces[row.site]));
  }

  // One corrupted copy of a weight or bias serves all images, unless a fault in that value is for
  // one image only. Then all the faults in that value are replayed. Slices may overlap in any way,
  // so where there is one, all the faults after the first replayed one are replayed too.
  const auto is_for_one = [&](const Row& row) { return row.image != kAbsent && images > 1; };
  std::set<std::array<int64_t, 5>> unshared;
  std::array<bool, 2> has_slices{}, has_replayed{};  // for the weight and the bias
  for (const Checked& fault : faults) {
    if (!fault.row.is_in_filter()) continue;
    if (is_for_one(fault.row)) unshared.insert(value_named_by(fault.row));
    has_slices.at(fault.row.site) |= fault.is_slice();
  }
  const auto is_replayed = [&](const Row& row) {
    if (!has_slices.at(row.site)) return unshared.count(value_named_by(row)) > 0;
    return has_replayed.at(row.site) |= is_for_one(row);
  };

  Schedule schedule;
  for (const Checked& fault : faults) {
    const Row& row = fault.row;
    if (row.where() == Site::kInput) {
      schedule.input.push_back(fault);
    } else if (row.where() == Site::kOutput) {
      schedule.output.push_back(fault);
    } else if (row.is_in_filter() && !is_replayed(row)) {
      (row.where() == Site::kWeight ? schedule.weight : schedule.bias).push_back(fault);
    } else {
      schedule.replayed.push_back(fault);
    }
  }
  return schedule;
}

}  // namespace

at::Tensor conv2d_with_faults(std::string_view caller, const at::Tensor& input,
                              const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                              at::IntArrayRef stride, at::OptionalIntArrayRef padding,
                              at::IntArrayRef dilation, int64_t groups, const at::Tensor& faults) {
  const std::string name(caller);
  const conv::Checks check(name.c_str());
  const at::Tensor clean_bias = bias.value_or(at::Tensor());
  const conv::Geometry geometry =
      check.conv2d(input, weight, clean_bias, {stride, padding, dilation, groups});
  check.limits(input, weight, geometry);
  const Schedule schedule = schedule_of(Table(caller, faults), input, weight, clean_bias, geometry);

  const at::Tensor inputs = corrupted(input, schedule.input);
  const at::Tensor weights = corrupted(weight, schedule.weight);
  const at::Tensor biases = corrupted(clean_bias, schedule.bias);
  at::Tensor output =
      conv::dispatch_conv2d(inputs, weights, bias ? std::optional(biases) : std::nullopt, stride,
                            padding, dilation, groups);
  replay_in_place(inputs, weights, biases, output, geometry, schedule.replayed);
  corrupt_in_place(output, schedule.output);
  return output;
}

at::Tensor corrupt(std::string_view caller, const at::Tensor& tensor, const at::Tensor& faults) {
  const std::string name(caller);
  check_dense(name.c_str(), "the tensor", tensor);
  check_device(name.c_str(), "the tensor", tensor);
  const at::ScalarType format = tensor.scalar_type();
  const std::array formats{at::kHalf, at::kBFloat16, at::kFloat, at::kDouble,
                           at::kChar, at::kByte,     at::kInt};
  TORCH_CHECK_TYPE(std::count(formats.begin(), formats.end(), format) > 0, caller,
                   ": the tensor's dtype is ", name_of(format),
                   ", but a float type, int8, uint8 or int32 is expected");

  const Table table(caller, faults);
  Faults checked;
  for (const Row& row : table.rows()) {
    const bool batched = !row.is_in_filter() && tensor.dim() == 4;
    const Space space{tensor.sizes().slice(batched ? 1 : 0), batched ? tensor.size(0) : 1, 0,
                      format};
    checked.push_back(table.checked(checked.size(), space));
  }
  return checked.empty() ? tensor.clone() : corrupted(tensor, checked);
}

}  // namespace highway_ext::faults
