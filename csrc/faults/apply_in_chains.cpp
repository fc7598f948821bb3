#include <ATen/DeviceGuard.h>

#include <algorithm>
#include <array>
#include <utility>

#include "common/dispatch.h"
#include "conv/tensors.h"
#include "faults/apply.h"
#include "faults/lists.h"

namespace highway_ext::faults {
namespace {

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

StepSite step_site_of(const Row& row) {
  if (row.is_in_filter()) return kInFilter;
  if (row.where() == Site::kAccumulator) return kAccumulator;
  return row.where() == Site::kInputOperand ? kInputOperand : kWeightOperand;
}

bool have_the_same_places(const ChainSlice& a, const ChainSlice& b) {
  const auto same = [](const Lattice& x, const Lattice& y) {
    return x.first == y.first && x.axes == y.axes &&
           std::equal(x.counts, x.counts + x.axes, y.counts) &&
           std::equal(x.strides, x.strides + x.axes, y.strides);
  };
  return a.site == b.site && a.first_image == b.first_image && a.images == b.images &&
         same(a.outputs, b.outputs) && same(a.steps, b.steps);
}

// Gives a replay's faults their positions.
class ReplayLists {
 public:
  ReplayLists(const conv::ConvolveArgs& args, const Faults& faults)
      : args_(args), pixels_(int64_t{args.output.height} * args.output.width) {
    for (const Checked& fault : faults) {
      if (fault.is_slice()) {
        add_slice(fault);
      } else {
        add_single(fault);
      }
    }
    merge(in_filters), merge(in_chains);
    if (!slices.empty()) include_slices_in_lists(faults);
    compose_repeated_slices();
  }

  std::vector<Corruption> in_filters, in_chains;
  std::vector<ChainSlice> slices;
  int64_t chains_in_slices = 0;

 private:
  // A launch can have this many threads.
  static constexpr int64_t kMostChainsInSlices = int64_t{1} << 36;

  int step_of(const Row& row) const {
    const auto& at = row.index;
    if (row.where() == Site::kBias) return args_.steps();
    if (row.where() != Site::kWeight) return static_cast<int>(row.step);
    return static_cast<int>((at[1] * args_.weight.height + at[2]) * args_.weight.width + at[3]);
  }

  int64_t pixel_of(const Row& row) const {
    return row.is_in_filter() ? 0 : row.index[1] * args_.output.width + row.index[2];
  }

  void add_single(const Checked& fault) {
    const Row& row = fault.row;
    auto& list = row.is_in_filter() ? in_filters : in_chains;
    add_corruptions(list, fault, args_.output.batch, [&](int64_t image) {
      const int64_t plane = image * args_.output.channels + row.index[0];
      return row.is_in_filter() ? position_in_filter(args_, plane, step_of(row))
                                : position_in_chain(args_, plane * pixels_ + pixel_of(row),
                                                    step_of(row), step_site_of(row));
    });
  }

  void add_slice(const Checked& fault) {
    const Row& row = fault.row;
    const bool all = row.image == kAbsent;
    ChainSlice slice{.first_image = all ? 0 : static_cast<int>(row.image),
                     .images = all ? args_.output.batch : 1,
                     .outputs = Lattice::of_one(row.index[0] * pixels_ + pixel_of(row)),
                     .steps = Lattice::of_one(step_of(row)),
                     .site = step_site_of(row),
                     .effect = fault.effect,
                     .chains_before = chains_in_slices};
    const int64_t width = args_.weight.width;
    const std::array<int64_t, 3> in_output{pixels_, args_.output.width, 1};
    const std::array<int64_t, 5> in_steps{0, args_.weight.height * width, width, 1, 1};
    for (const auto [dim, count, stride] : fault.axes) {
      if (dim == kStepDim || (dim > 0 && row.is_in_filter())) {
        slice.steps.add_axis(count, stride * in_steps.at(dim));
      } else {
        slice.outputs.add_axis(count, stride * in_output.at(dim));
      }
    }
    if (row.is_in_filter()) slice.outputs.add_axis(pixels_, 1);
    chains_in_slices += slice.images * slice.outputs.size;
    TORCH_CHECK_VALUE(chains_in_slices <= kMostChainsInSlices, "conv2d: the slices strike over ",
                      chains_in_slices - 1, " sums, but at most 2^36 in one call are expected");
    slices.push_back(slice);
  }

  // Makes the lists again. This time a slice adds itself, in its turn, at each of their positions.
  void include_slices_in_lists(const Faults& faults) {
    const std::vector<Corruption> of_filters = std::exchange(in_filters, {});
    const std::vector<Corruption> of_chains = std::exchange(in_chains, {});
    const int64_t outputs = args_.output.channels * pixels_, steps = args_.steps();
    auto next = slices.begin();
    for (const Checked& fault : faults) {
      if (!fault.is_slice()) {
        add_single(fault);
        continue;
      }
      const ChainSlice& slice = *next++;
      const bool is_filter = slice.site == kInFilter;
      for (const Corruption& single : is_filter ? of_filters : of_chains) {
        const int64_t at = single.position;
        const int64_t chain = is_filter ? at / (steps + 1) * pixels_ : at / kStepSites / steps;
        const int64_t step = is_filter ? at % (steps + 1) : at / kStepSites % steps;
        if ((is_filter || at % kStepSites == slice.site) && slice.steps.holds(step) &&
            slice.holds(static_cast<int>(chain / outputs), chain % outputs)) {
          (is_filter ? in_filters : in_chains)
              .push_back({at, slice.effect.and_mask, slice.effect.xor_mask});
        }
      }
    }
    merge(in_filters), merge(in_chains);
  }

  // Every replay looks through all the slices, so a series in the same places becomes one.
  void compose_repeated_slices() {
    chains_in_slices = 0;
    for (ChainSlice next : std::exchange(slices, {})) {
      if (!slices.empty() && have_the_same_places(slices.back(), next)) {
        slices.back().effect = composed(slices.back().effect, next.effect);
        continue;
      }
      next.chains_before = chains_in_slices;
      chains_in_slices += next.images * next.outputs.size;
      slices.push_back(next);
    }
  }

  const conv::ConvolveArgs& args_;
  int64_t pixels_;
};

}  // namespace

void replay_in_place(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                     const at::Tensor& output, const conv::Geometry& geometry,
                     const Faults& faults) {
  if (faults.empty() || output.numel() == 0) return;
  const at::Tensor inputs = materialized(input), weights = materialized(weight);
  const at::Tensor biases = bias.defined() ? materialized(bias).contiguous() : bias;
  const conv::ConvolveArgs args = conv::args_of(inputs, weights, biases, output, geometry);
  const int64_t pixels = int64_t{args.output.height} * args.output.width;

  const ReplayLists lists(args, faults);
  const std::vector<int64_t> planes = owners_of(lists.in_filters, position_in_filter(args, 1, 0));
  std::vector<int64_t> chains =
      owners_of(lists.in_chains, position_in_chain(args, 1, 0, kInputOperand));
  const auto is_in_planes = [&](int64_t chain) {
    return std::binary_search(planes.begin(), planes.end(), chain / pixels);
  };
  chains.erase(std::remove_if(chains.begin(), chains.end(), is_in_planes), chains.end());

  const at::Device device = output.device();
  const c10::DeviceGuard device_guard(device);
  const Uploaded filter_list(lists.in_filters, device), step_list(lists.in_chains, device);
  const Uploaded plane_list(planes, device), chain_list(chains, device);
  const Uploaded slice_list(lists.slices, device);
  const ReplayArgs replay{.args = args,
                          .in_filters = {filter_list.list(), filter_list.count()},
                          .in_chains = {step_list.list(), step_list.count()},
                          .slices = slice_list.list(),
                          .planes = plane_list.list(),
                          .chains = chain_list.list(),
                          .slice_count = static_cast<int>(slice_list.count()),
                          .plane_count = plane_list.count(),
                          .chain_count = chain_list.count(),
                          .chains_in_slices = lists.chains_in_slices};
  run_kernel(device, replay);
}

}  // namespace highway_ext::faults
