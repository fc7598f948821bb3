#include "lstm/paths_cuda.h"

#include <ATen/Context.h>

#include <array>
#include <atomic>

namespace highway_ext::lstm {
namespace {

using SharedPath = std::atomic<std::optional<cuda::Path>>;
static_assert(SharedPath::is_always_lock_free);

SharedPath forced{};
std::array<SharedPath, 2> taken{};

}  // namespace

bool allows_tf32() { return at::globalContext().allowTF32CuDNN(at::Float32Op::RNN); }

cuda::Plan choose_plan(cuda::Pass pass, const Layer& layer) {
  const std::optional<cuda::Path> path = forced;
  const std::optional<cuda::Plan> plan =
      path ? cuda::plan_path(*path, pass, layer, current_device(), allows_tf32())
           : cuda::plan_fastest(pass, layer, current_device(), allows_tf32());
  TORCH_CHECK_NOT_IMPLEMENTED(plan, "HighwayLSTM: the forced path cannot run hidden size ",
                              layer.hidden, " in this dtype on this card");
  taken[static_cast<int>(pass)] = plan->path;
  return *plan;
}

void force_path(std::optional<cuda::Path> path) { forced = path; }

std::optional<cuda::Path> last_path(cuda::Pass pass) { return taken[static_cast<int>(pass)]; }

}  // namespace highway_ext::lstm
