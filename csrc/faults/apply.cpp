#include "faults/apply.h"

#include <ATen/DeviceGuard.h>
#include <ATen/ops/empty.h>

#include <algorithm>

#include "common/dispatch.h"
#include "common/upload.h"
#include "conv/tensors.h"

namespace highway_ext::faults {
namespace {

// A copy of a list on the device that does the work.
template <typename T>
class Uploaded {
 public:
  Uploaded(const std::vector<T>& items, at::Device device)
      : count_(static_cast<int64_t>(items.size())) {
    if (items.empty()) return;
    const at::Tensor words = at::empty({count_, sizeof(T) / sizeof(int32_t)}, at::kInt);
    std::copy(items.begin(), items.end(), static_cast<T*>(words.data_ptr()));
    words_ = upload(words, device);
  }

  const T* list() const {
    return count_ > 0 ? static_cast<const T*>(words_.const_data_ptr()) : nullptr;
  }
  int64_t count() const { return count_; }

 private:
  int64_t count_;
  at::Tensor words_;
};

// Adds one corruption for each image that the fault applies to, at `position_of(image)`.
template <typename PositionOf>
void add_corruptions(std::vector<Corruption>& corruptions, const Checked& fault, int64_t images,
                     PositionOf position_of) {
  const bool all = fault.row.image == kAbsent;
  const int64_t end = all ? images : fault.row.image + 1;
  for (int64_t image = all ? 0 : fault.row.image; image < end; ++image) {
    corruptions.push_back({position_of(image), fault.effect.and_mask, fault.effect.xor_mask});
  }
}

// Sorts the corruptions by position, and composes those at the same position into one.
void merge(std::vector<Corruption>& corruptions) {
  std::stable_sort(
      corruptions.begin(), corruptions.end(),
      [](const Corruption& a, const Corruption& b) { return a.position < b.position; });
  size_t count = 0;
  for (const Corruption next : corruptions) {
    if (count > 0 && corruptions[count - 1].position == next.position) {
      Corruption& last = corruptions[count - 1];
      last = {next.position, last.and_mask & next.and_mask, next(last.xor_mask)};
    } else {
      corruptions[count++] = next;
    }
  }
  corruptions.resize(count);
}

// Returns the planes or chains that hold the sorted corruptions. Each spans `positions` positions.
std::vector<int64_t> owners_of(const std::vector<Corruption>& corruptions, int64_t positions) {
  std::vector<int64_t> owners;
  for (const Corruption& corruption : corruptions) {
    if (owners.empty() || owners.back() != corruption.position / positions) {
      owners.push_back(corruption.position / positions);
    }
  }
  return owners;
}

StepSite step_site_of(Site site) {
  if (site == Site::kAccumulator) return kAccumulator;
  return site == Site::kInputOperand ? kInputOperand : kWeightOperand;
}

}  // namespace

void corrupt_in_place(const at::Tensor& tensor, const Faults& faults) {
  std::vector<Corruption> corruptions;
  const at::IntArrayRef strides = tensor.strides();
  for (const Checked& fault : faults) {
    const size_t rank = fault.row.rank(), first = strides.size() - rank;
    int64_t position = 0;
    for (size_t i = 0; i < rank; ++i) position += fault.row.index[i] * strides[first + i];
    add_corruptions(corruptions, fault, first > 0 ? tensor.size(0) : 1,
                    [&](int64_t image) { return position + image * strides[0]; });
  }
  if (corruptions.empty()) return;
  merge(corruptions);

  const c10::DeviceGuard device_guard(tensor.device());
  const Uploaded uploaded(corruptions, tensor.device());
  const CorruptArgs args{static_cast<std::byte*>(tensor.data_ptr()),
                         static_cast<int>(tensor.element_size()),
                         {uploaded.list(), uploaded.count()}};
  run_kernel(tensor.device(), args);
}

at::Tensor corrupted(const at::Tensor& tensor, const Faults& faults) {
  if (faults.empty()) return tensor;
  at::Tensor copy = tensor.clone();
  corrupt_in_place(copy, faults);
  return copy;
}

void replay_in_place(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                     const at::Tensor& output, const conv::Geometry& geometry,
                     const Faults& faults) {
  if (faults.empty() || output.numel() == 0) return;
  const at::Tensor inputs = materialized(input), weights = materialized(weight);
  const at::Tensor biases = bias.defined() ? materialized(bias).contiguous() : bias;
  const conv::ConvolveArgs args = conv::args_of(inputs, weights, biases, output, geometry);
  const int64_t width = args.output.width, pixels = args.output.height * width;

  std::vector<Corruption> in_filters, in_chains;
  for (const Checked& fault : faults) {
    const Row& row = fault.row;
    const auto& at = row.index;
    const auto plane = [&](int64_t image) { return image * args.output.channels + at[0]; };
    if (row.is_in_filter()) {
      const int64_t step = row.where() == Site::kBias
                               ? args.steps()
                               : (at[1] * args.weight.height + at[2]) * args.weight.width + at[3];
      add_corruptions(in_filters, fault, args.output.batch, [&](int64_t image) {
        return position_in_filter(args, plane(image), static_cast<int>(step));
      });
    } else {
      add_corruptions(in_chains, fault, args.output.batch, [&](int64_t image) {
        return position_in_chain(args, plane(image) * pixels + at[1] * width + at[2],
                                 static_cast<int>(row.step), step_site_of(row.where()));
      });
    }
  }
  merge(in_filters);
  merge(in_chains);
  const std::vector<int64_t> planes = owners_of(in_filters, position_in_filter(args, 1, 0));
  std::vector<int64_t> chains = owners_of(in_chains, position_in_chain(args, 1, 0, kInputOperand));
  const auto is_in_planes = [&](int64_t chain) {
    return std::binary_search(planes.begin(), planes.end(), chain / pixels);
  };
  chains.erase(std::remove_if(chains.begin(), chains.end(), is_in_planes), chains.end());

  const at::Device device = output.device();
  const c10::DeviceGuard device_guard(device);
  const Uploaded filter_list(in_filters, device), step_list(in_chains, device);
  const Uploaded plane_list(planes, device), chain_list(chains, device);
  const ReplayArgs replay{.args = args,
                          .in_filters = {filter_list.list(), filter_list.count()},
                          .in_chains = {step_list.list(), step_list.count()},
                          .planes = plane_list.list(),
                          .chains = chain_list.list(),
                          .plane_count = plane_list.count(),
                          .chain_count = chain_list.count()};
  run_kernel(device, replay);
}

}  // namespace highway_ext::faults
