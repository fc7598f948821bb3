// Plans how to join a PackedSequence's rows, which means to lay them one after another.
#include <ATen/DeviceGuard.h>

#include <algorithm>
#include <numeric>

#include "common/checks.h"
#include "common/upload.h"
#include "rnn/checks.h"
#include "rnn/ops.h"

namespace highway_ext::rnn {

at::Tensor plan_joining(const at::Tensor& batch_sizes, at::Device device) {
  TORCH_CHECK_VALUE(
      batch_sizes.is_cpu() && batch_sizes.layout() == at::kStrided && batch_sizes.dim() == 1 &&
          batch_sizes.scalar_type() == at::kLong && batch_sizes.numel() <= kMaxTokens,
      kCaller, ": batch_sizes is a ", batch_sizes.toString(), " of shape ", batch_sizes.sizes(),
      ", but an int64 vector on the CPU is expected, of at most ", kMaxTokens, " steps");
  const at::Tensor contiguous = batch_sizes.contiguous();
  const at::IntArrayRef sizes(contiguous.const_data_ptr<int64_t>(), contiguous.numel());
  const auto count = [&] { return std::accumulate(sizes.begin(), sizes.end(), int64_t{0}); };
  TORCH_CHECK_VALUE(!sizes.empty() && all_within(sizes, 1, kMaxTokens) &&
                        std::is_sorted(sizes.rbegin(), sizes.rend()) && count() <= kMaxTokens,
                    kCaller, ": batch_sizes is ", sizes,
                    ", but positive sizes that never grow are expected, with a sum of at most ",
                    kMaxTokens);

  const int64_t batch = sizes[0], tokens = count();
  const at::Tensor table = batch_sizes.new_empty({2 * (batch + tokens)}, at::kInt);
  int32_t *lengths = table.data_ptr<int32_t>(), *starts = lengths + batch;
  int32_t *places = starts + batch, *owners = places + tokens;
  auto length = static_cast<int32_t>(sizes.size());
  for (int32_t row = 0, start = 0; row < batch; ++row, start += length) {
    while (sizes[length - 1] <= row) --length;
    lengths[row] = length, starts[row] = start;
    std::fill_n(owners + start, length, row);
  }
  for (int32_t step = 0; step < lengths[0]; ++step) {
    places = std::transform(starts, starts + sizes[step], places,
                            [step](int32_t start) { return start + step; });
  }
  if (!device.is_cuda()) return table.to(device);
  const c10::DeviceGuard device_guard(device);
  return upload(table, device);
}

}  // namespace highway_ext::rnn
