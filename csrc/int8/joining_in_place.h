// Rewrites a recording so that the inputs of a concatenation are written straight into its result.
#pragma once

#include "int8/recorder.h"

namespace highway_ext::int8 {

// A buffer whose bytes a concatenation would merely copy becomes some of the channels of the
// result. A concatenation that has nothing left to do is dropped. No value changes.
void join_in_place(Recording& recording);

}  // namespace highway_ext::int8
