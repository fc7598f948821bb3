#include "common/backend_cuda.h"
#include "int8/layers/backend.h"
#include "int8/layers/cuda/kernels.h"

namespace highway_ext::int8::layers {

const Backend& Backend::on_cuda() {
  static const Backend backend{in_current_stream<cuda::run>};
  return backend;
}

}  // namespace highway_ext::int8::layers
