// Running a layer on either kind of device.
#pragma once

#include "int8/layers/args.h"

namespace highway_ext::int8::layers {

void run_on_cpu(const Layer& layer);

// On the current device and stream.
void run_on_cuda(const Layer& layer);

}  // namespace highway_ext::int8::layers
