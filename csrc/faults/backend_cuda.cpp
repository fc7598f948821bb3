#include "common/backend_cuda.h"
#include "faults/backend.h"
#include "faults/cuda/kernels.h"

namespace highway_ext::faults {

const Backend& Backend::on_cuda() {
  static const Backend backend{in_current_stream<cuda::strike>, in_current_stream<cuda::replay>};
  return backend;
}

}  // namespace highway_ext::faults
