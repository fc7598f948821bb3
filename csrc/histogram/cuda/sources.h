// Matching with a source, which gives each sample its quantile.
#pragma once

#include "histogram/args.h"
#include "histogram/cuda/paths.h"

namespace highway_ext::histogram::cuda {

// Looks each sample up in the source, and its quantile in the reference.
void match_from_source(const MatchArgs& args, const Context& context);

}  // namespace highway_ext::histogram::cuda
