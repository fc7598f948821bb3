#include "faults/apply.h"

#include <ATen/DeviceGuard.h>
#include <ATen/ops/empty.h>

#include <algorithm>

#include "common/dispatch.h"
#include "common/upload.h"
#include "conv/tensors.h"

namespace highway_ext::faults {
namespace {

// A list on the device that does the work.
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

// Adds the fault's strike on each image that it hits, at `place_of(image)`.
template <typename PlaceOf>
void add_strikes(std::vector<Strike>& strikes, const Checked& fault, int64_t images,
                 PlaceOf place_of) {
  const bool all = fault.row.image == kAbsent;
  const int64_t end = all ? images : fault.row.image + 1;
  for (int64_t image = all ? 0 : fault.row.image; image < end; ++image) {
    strikes.push_back({place_of(image), fault.effect.keep, fault.effect.toggle});
  }
}

// Sorts by place, and makes one strike of those that share a place.
void merge(std::vector<Strike>& strikes) {
  std::stable_sort(strikes.begin(), strikes.end(),
                   [](const Strike& a, const Strike& b) { return a.place < b.place; });
  size_t count = 0;
  for (const Strike next : strikes) {
    if (count > 0 && strikes[count - 1].place == next.place) {
      Strike& last = strikes[count - 1];
      last = {next.place, last.keep & next.keep, next(last.toggle)};
    } else {
      strikes[count++] = next;
    }
  }
  strikes.resize(count);
}

// The planes or the chains that sorted strikes lie in, given how many places each has.
std::vector<int64_t> owners_of(const std::vector<Strike>& strikes, int64_t places) {
  std::vector<int64_t> owners;
  for (const Strike& strike : strikes) {
    if (owners.empty() || owners.back() != strike.place / places) {
      owners.push_back(strike.place / places);
    }
  }
  return owners;
}

Moment moment_of(Site site) {
  if (site == Site::kAccumulator) return kAccumulator;
  return site == Site::kInputOperand ? kInputOperand : kWeightOperand;
}

}  // namespace

void strike_in_place(const at::Tensor& tensor, const Faults& faults) {
  std::vector<Strike> strikes;
  const at::IntArrayRef strides = tensor.strides();
  for (const Checked& fault : faults) {
    const size_t rank = fault.row.rank(), first = strides.size() - rank;
    int64_t place = 0;
    for (size_t i = 0; i < rank; ++i) place += fault.row.index[i] * strides[first + i];
    add_strikes(strikes, fault, first > 0 ? tensor.size(0) : 1,
                [&](int64_t image) { return place + image * strides[0]; });
  }
  if (strikes.empty()) return;
  merge(strikes);

  const c10::DeviceGuard device_guard(tensor.device());
  const Uploaded uploaded(strikes, tensor.device());
  const StrikeArgs args{static_cast<std::byte*>(tensor.data_ptr()),
                        static_cast<int>(tensor.element_size()),
                        {uploaded.list(), uploaded.count()}};
  run_kernel(tensor.device(), args);
}

at::Tensor struck(const at::Tensor& tensor, const Faults& faults) {
  if (faults.empty()) return tensor;
  at::Tensor copy = tensor.clone();
  strike_in_place(copy, faults);
  return copy;
}

void replay_in_place(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                     const at::Tensor& output, const conv::Geometry& geometry,
                     const Faults& faults) {
  if (faults.empty() || output.numel() == 0) return;
  const at::Tensor inputs = in_memory(input), weights = in_memory(weight);
  const at::Tensor biases = bias.defined() ? in_memory(bias).contiguous() : bias;
  const conv::ConvolveArgs args = conv::args_of(inputs, weights, biases, output, geometry);
  const int64_t width = args.output.width, pixels = args.output.height * width;

  std::vector<Strike> in_filters, in_chains;
  for (const Checked& fault : faults) {
    const Row& row = fault.row;
    const auto& at = row.index;
    const auto plane = [&](int64_t image) { return image * args.output.channels + at[0]; };
    if (row.is_in_filter()) {
      const int64_t step = row.where() == Site::kBias
                               ? args.steps()
                               : (at[1] * args.weight.height + at[2]) * args.weight.width + at[3];
      add_strikes(in_filters, fault, args.output.batch, [&](int64_t image) {
        return place_in_filter(args, plane(image), static_cast<int>(step));
      });
    } else {
      add_strikes(in_chains, fault, args.output.batch, [&](int64_t image) {
        return place_in_chain(args, plane(image) * pixels + at[1] * width + at[2],
                              static_cast<int>(row.step), moment_of(row.where()));
      });
    }
  }
  merge(in_filters);
  merge(in_chains);
  const std::vector<int64_t> planes = owners_of(in_filters, place_in_filter(args, 1, 0));
  std::vector<int64_t> chains = owners_of(in_chains, place_in_chain(args, 1, 0, kInputOperand));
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
