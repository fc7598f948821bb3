// The dtypes that samples may have, and what each can hold.
#pragma once

#include <c10/core/ScalarType.h>

#include <optional>

#include "histogram/args.h"

namespace highway_ext::histogram {

// An error calls the dtype by `name` and `suffix`, such as "x" and "'s dtype".
Element element_of(const char* caller, const char* name, const char* suffix, at::ScalarType dtype);

// NaN for a floating type.
Interval integer_range(Element type);

// -9999.9 must find the float32 that was stored for it, and 300 must find nothing in uint8, so for
// that the result is NaN.
double as_stored(std::optional<double> nodata, Element type);

// A result that would be stored as `nodata` takes the next value of the type, on its own side.
Hole hole_for(std::optional<double> nodata, Element type);

}  // namespace highway_ext::histogram
