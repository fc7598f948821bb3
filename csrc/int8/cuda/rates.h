// What each kind of work costs with each tile.
#pragma once

#include <array>

namespace highway_ext::int8::cuda {

// Amounts of work, or the microseconds for a unit of each. candidates.cpp says what they are.
using Terms = std::array<double, 10>;

// `tile` is an index in kTiles.
const Terms& rates_of(int tile);

}  // namespace highway_ext::int8::cuda
