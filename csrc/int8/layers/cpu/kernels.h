// The layers' kernels on the CPU.
#pragma once

#include "int8/layers/args.h"

namespace highway_ext::int8::layers::cpu {

void run(const Layer& layer);

}  // namespace highway_ext::int8::layers::cpu
