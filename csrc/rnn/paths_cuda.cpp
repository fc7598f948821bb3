#include "rnn/paths_cuda.h"

#include <ATen/Context.h>

#include <array>
#include <atomic>

namespace highway_ext::rnn {
namespace {

using SharedPath = std::atomic<std::optional<cuda::Path>>;
static_assert(SharedPath::is_always_lock_free);

SharedPath forced{};
std::array<SharedPath, 2> taken{};
std::atomic<bool> forced_one_team{false};

std::optional<cuda::Plan> forced_plan(cuda::Path path, cuda::Pass pass, const Layer& layer) {
  Device device = current_device();
  const std::optional<cuda::Plan> plan = cuda::plan_path(path, pass, layer, device, allows_tf32());
  if (!plan || !forced_one_team) return plan;
  device.multiprocessors = plan->blocks;
  device.resident_clusters.fill(1);
  return cuda::plan_path(path, pass, layer, device, allows_tf32());
}

}  // namespace

bool allows_tf32() { return at::globalContext().allowTF32CuDNN(at::Float32Op::RNN); }

cuda::Plan choose_plan(cuda::Pass pass, const Layer& layer) {
  const std::optional<cuda::Path> path = forced;
  const std::optional<cuda::Plan> plan =
      path ? forced_plan(*path, pass, layer)
           : cuda::plan_fastest(pass, layer, current_device(), allows_tf32());
  TORCH_CHECK_NOT_IMPLEMENTED(plan, "HighwayLSTM: the forced path cannot run hidden size ",
                              layer.hidden, " in this dtype on this card");
  taken[static_cast<int>(pass)] = plan->path;
  return *plan;
}

void force_path(std::optional<cuda::Path> path, bool one_team) {
  forced = path;
  forced_one_team = one_team;
}

std::optional<cuda::Path> last_path(cuda::Pass pass) { return taken[static_cast<int>(pass)]; }

}  // namespace highway_ext::rnn
