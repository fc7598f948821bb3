#include <pybind11/pybind11.h>

#include "lstm/cpu/recurrence.h"

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("_lstm_instruction_set", &highway_ext::lstm::cpu::instruction_set);
}
