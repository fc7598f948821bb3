// Builds the kernels' lists of corruptions on the host, and copies them to the device.
#pragma once

#include <ATen/ops/empty.h>

#include <algorithm>
#include <vector>

#include "common/upload.h"
#include "faults/table.h"

namespace highway_ext::faults {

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

// Returns the corruption that does `first` and then `next`, at their position.
inline Corruption composed(const Corruption& first, const Corruption& next) {
  return {next.position, first.and_mask & next.and_mask, next(first.xor_mask)};
}

// Sorts the corruptions by position, and composes those at the same position into one.
inline void merge(std::vector<Corruption>& corruptions) {
  std::stable_sort(
      corruptions.begin(), corruptions.end(),
      [](const Corruption& a, const Corruption& b) { return a.position < b.position; });
  size_t count = 0;
  for (const Corruption next : corruptions) {
    if (count > 0 && corruptions[count - 1].position == next.position) {
      corruptions[count - 1] = composed(corruptions[count - 1], next);
    } else {
      corruptions[count++] = next;
    }
  }
  corruptions.resize(count);
}

}  // namespace highway_ext::faults
