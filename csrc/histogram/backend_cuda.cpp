#include <atomic>

#include "common/backend_cuda.h"
#include "histogram/backend.h"
#include "histogram/cuda/kernels.h"
#include "histogram/paths_cuda.h"

namespace highway_ext::histogram {
namespace {

std::atomic<bool> is_cramped{false};

template <auto kFunction, typename... Arguments>
void in_context(Arguments... arguments) {
  kFunction(arguments..., {current_stream(), current_device(), is_cramped, allocate_scratch});
}

}  // namespace

const Backend& Backend::on_cuda() {
  static const Backend backend{in_context<cuda::sort>,          in_context<cuda::match_exactly>,
                               in_context<cuda::count>,         in_context<cuda::match_by_bins>,
                               in_context<cuda::accumulate>,    in_context<cuda::assert_int64>,
                               in_context<cuda::assert_counts>, in_context<cuda::assert_demands>};
  return backend;
}

void force(bool cramped) { is_cramped = cramped; }

}  // namespace highway_ext::histogram
