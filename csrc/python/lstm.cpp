#include "lstm/cpu/recurrence.h"
#include "python/bindings.h"

namespace highway_ext {

void bind_lstm(pybind11::module_& module) {
  module.def("_lstm_instruction_set", &lstm::cpu::instruction_set);
  module.def("_lstm_force_instruction_set", &lstm::cpu::force_instruction_set);
}

}  // namespace highway_ext
