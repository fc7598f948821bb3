#include "common/cpu/choice.h"
#include "python/bindings.h"

namespace highway_ext {

void bind_cpu(pybind11::module_& module) {
  module.def("_instruction_set", &instruction_set);
  module.def("_force_instruction_set", &force_instruction_set);
}

}  // namespace highway_ext
