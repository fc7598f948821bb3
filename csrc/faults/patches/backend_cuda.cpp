#include "common/backend_cuda.h"
#include "faults/patches/backend.h"
#include "faults/patches/cuda/kernels.h"

namespace highway_ext::faults::patches {

const Backend& Backend::on_cuda() {
  static const Backend backend{in_current_stream<cuda::gather>, in_current_stream<cuda::compare>};
  return backend;
}

}  // namespace highway_ext::faults::patches
