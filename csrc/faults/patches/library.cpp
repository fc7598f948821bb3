// Registers the operators on patches.
#include <torch/library.h>

#include "faults/patches/ops.h"

namespace highway_ext::faults::patches {

TORCH_LIBRARY_FRAGMENT(highway_ext, library) {
  library.def(
      "patches_gather(Tensor clean, Tensor pixels, Tensor versions, int[] window, float outside, "
      "int block_pixels) -> Tensor");
  library.def("patches_compare(Tensor clean, Tensor pixels, Tensor versions) -> Tensor");
}

TORCH_LIBRARY_IMPL(highway_ext, CompositeExplicitAutograd, library) {
  library.impl("patches_gather", &gather);
  library.impl("patches_compare", &compare);
}

}  // namespace highway_ext::faults::patches
