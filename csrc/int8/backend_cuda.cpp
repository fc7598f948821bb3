#include <c10/cuda/CUDAGraphsC10Utils.h>

#include <algorithm>
#include <atomic>

#include "common/backend_cuda.h"
#include "int8/backend.h"
#include "int8/paths_cuda.h"

namespace highway_ext::int8 {
namespace {

std::atomic<Tier> highest_tier{Tier::kHopper};
std::atomic<int> forced_columns{0};
std::atomic<bool> is_cramped{false};
std::atomic<bool> has_run{false};
std::atomic<cuda::Kernel> latest{};

cuda::Context current_context() {
  Device device = current_device();
  device.tier = std::min<Tier>(device.tier, highest_tier);
  if (is_cramped) device.multiprocessors = 2;
  const int columns = forced_columns;
  return {current_stream(), device, columns > 0 ? std::optional(columns) : std::nullopt, is_cramped,
          allocate_scratch};
}

int64_t prepared_bytes_on_cuda(const Filter& filter) { return cuda::layout_of(filter).bytes; }

void prepare_on_cuda(const PrepareArgs& args) { cuda::prepare(args, current_context()); }

void convolve_on_cuda(const ConvolveArgs& args) {
  const cuda::Context context = current_context();
  latest = cuda::convolve(args, context);
  if (args.checks_sums) cuda::check_sums(args.prepared, context);
  has_run = true;
}

bool is_capturing_on_cuda() {
  return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
}

bool has_happened_on_cuda(const c10::Event& event) {
  const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
  return event.query();
}

}  // namespace

const Backend& Backend::on_cuda() {
  static const Backend backend{prepared_bytes_on_cuda, prepare_on_cuda, convolve_on_cuda,
                               is_capturing_on_cuda, has_happened_on_cuda};
  return backend;
}

void force(Tier tier, std::optional<int> columns, bool cramped) {
  highest_tier = tier;
  forced_columns = columns.value_or(0);
  is_cramped = cramped;
}

std::optional<cuda::Kernel> last_kernel() {
  return has_run ? std::optional(latest.load()) : std::nullopt;
}

}  // namespace highway_ext::int8
