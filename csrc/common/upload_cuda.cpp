#include "common/context_cuda.h"
#include "common/cuda/upload.h"
#include "common/upload.h"

namespace highway_ext {

at::Tensor upload_to_cuda(const at::Tensor& table, at::Device device) {
  // Past this many launches, a copy through pinned memory is quicker.
  constexpr int64_t kMostLaunches = 4;
  at::Tensor copy = table.new_empty(table.sizes(), table.options().device(device));
  const auto words = static_cast<int64_t>(table.nbytes() / sizeof(int32_t));
  if (words <= kMostLaunches * kWordsPerLaunch || current_stream_is_capturing()) {
    upload_as_arguments(table.const_data_ptr(), copy.data_ptr(), words, current_stream());
    return copy;
  }
  const at::Tensor pinned = table.new_empty(table.sizes(), table.options().pinned_memory(true));
  std::memcpy(pinned.data_ptr(), table.const_data_ptr(), table.nbytes());
  return copy.copy_(pinned, /*non_blocking=*/true);
}

}  // namespace highway_ext
