// The dtypes that samples may have, and what each can hold.
#pragma once

#include <c10/core/ScalarType.h>

#include <optional>

#include "histogram/args.h"

namespace highway_ext::histogram {

// An error message calls the dtype `name` followed by `suffix`, such as "x" and "'s dtype".
Element element_of(const char* caller, const char* name, const char* suffix, at::ScalarType dtype);

// Returns the range of an integer type, or NaN for a floating-point one.
Interval integer_range(Element type);

// Returns `nodata` as the type would store it, so -9999.9 becomes the nearest float32. Returns NaN
// if the type cannot hold it, as with 300 in uint8.
double as_stored(std::optional<double> nodata, Element type);

// Finds the results that would be stored as `nodata`. Each is replaced by the type's next value on
// the same side.
Hole hole_for(std::optional<double> nodata, Element type);

}  // namespace highway_ext::histogram
