#include "faults/apply.h"

#include <ATen/DeviceGuard.h>

#include <utility>

#include "common/dispatch.h"
#include "faults/lists.h"

namespace highway_ext::faults {
namespace {

Lattice slice_in(const at::Tensor& tensor, const Checked& fault, int64_t position) {
  const size_t first = tensor.dim() - fault.row.rank();
  const bool all = fault.row.image == kAbsent;
  Lattice slice = Lattice::of_one(position);
  if (first > 0 && all) slice.add_axis(tensor.size(0), tensor.stride(0));
  if (first > 0 && !all) slice = Lattice::of_one(position + fault.row.image * tensor.stride(0));
  for (const Axis& axis : fault.axes) {
    slice.add_axis(axis.count, axis.stride * tensor.strides()[first + axis.dim]);
  }
  return slice;
}

}  // namespace

// Single values go together, and each slice has a launch of its own, which keeps their order.
void corrupt_in_place(const at::Tensor& tensor, const Faults& faults) {
  if (faults.empty() || tensor.numel() == 0) return;
  const c10::DeviceGuard device_guard(tensor.device());
  const auto run = [&](Corruptions list, const Lattice& slice, const Corruption& in_slice) {
    run_kernel(tensor.device(),
               CorruptArgs{static_cast<std::byte*>(tensor.data_ptr()),
                           static_cast<int>(tensor.element_size()), list, slice, in_slice});
  };
  std::vector<Corruption> singles;
  const auto run_singles = [&] {
    if (singles.empty()) return;
    merge(singles);
    const Uploaded uploaded(std::exchange(singles, {}), tensor.device());
    run({uploaded.list(), uploaded.count()}, {}, {});
  };

  const at::IntArrayRef strides = tensor.strides();
  for (const Checked& fault : faults) {
    const size_t rank = fault.row.rank(), first = strides.size() - rank;
    int64_t position = 0;
    for (size_t i = 0; i < rank; ++i) position += fault.row.index[i] * strides[first + i];
    if (fault.is_slice()) {
      run_singles();
      run({}, slice_in(tensor, fault, position), fault.effect);
    } else {
      add_corruptions(singles, fault, first > 0 ? tensor.size(0) : 1,
                      [&](int64_t image) { return position + image * strides[0]; });
    }
  }
  run_singles();
}

at::Tensor corrupted(const at::Tensor& tensor, const Faults& faults) {
  if (faults.empty()) return tensor;
  at::Tensor copy = tensor.clone();
  corrupt_in_place(copy, faults);
  return copy;
}

}  // namespace highway_ext::faults
