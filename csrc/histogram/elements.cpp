#include "histogram/elements.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>

#include "common/checks.h"
#include "histogram/rows.h"

namespace highway_ext::histogram {
namespace {

// What reads back from the type after `value` is written to it.
double rounded_to(Element type, double value) {
  with_typed(nullptr, type, [&](auto* pointer) {
    std::decay_t<decltype(*pointer)> stored{};
    convert(value, stored);
    value = static_cast<double>(stored);
  });
  return value;
}

}  // namespace

Element element_of(const char* caller, const char* name, const char* suffix, at::ScalarType dtype) {
  static constexpr std::array kTypes = {at::kHalf, at::kBFloat16, at::kFloat,  at::kDouble,
                                        at::kByte, at::kChar,     at::kUInt16, at::kShort,
                                        at::kInt,  at::kLong};
  const auto* found = std::find(kTypes.begin(), kTypes.end(), dtype);
  TORCH_CHECK_TYPE(found != kTypes.end(), caller, ": ", name, suffix, " is ", name_of(dtype),
                   ", but float16, bfloat16, float32, float64, uint8, int8, uint16, int16, int32 "
                   "or int64 is expected");
  return static_cast<Element>(found - kTypes.begin());  // The list is in Element's order.
}

Interval integer_range(Element type) {
  if (!is_integer(type)) return {NAN, NAN};
  return {rounded_to(type, -kInfinity), rounded_to(type, kInfinity)};
}

double as_stored(std::optional<double> nodata, Element type) {
  if (!nodata) return NAN;
  const double stored = rounded_to(type, *nodata);
  return stored == *nodata || (!is_integer(type) && is_finite(stored)) ? stored : NAN;
}

Hole hole_for(std::optional<double> nodata, Element type) {
  const double stored = as_stored(nodata, type);
  if (std::isnan(stored)) return {{NAN, NAN}, NAN, NAN, NAN, NAN, NAN};
  // Rounding keeps order, so a search through all doubles finds where the hole ends.
  const uint64_t first = ordered_bits(-kInfinity), end = ordered_bits(kInfinity) + 1;
  const auto value = from_ordered_bits<double>;
  const uint64_t start = first_where(
      first, end, [&](uint64_t bits) { return rounded_to(type, value(bits)) >= stored; });
  const uint64_t stop = first_where(
      start, end, [&](uint64_t bits) { return rounded_to(type, value(bits)) > stored; });
  double below = start > first ? rounded_to(type, value(start - 1)) : -kInfinity;
  double above = stop < end ? rounded_to(type, value(stop)) : kInfinity;
  if (stored == 0) {  // Some programs take a subnormal number for zero.
    const double least = type == Element::kFloat64 ? DBL_MIN : FLT_MIN;
    below = std::min(below, -least), above = std::max(above, least);
  }
  const double low = value(start), high = value(stop - 1);
  const auto narrow_low = static_cast<float>(low), narrow_high = static_cast<float>(high);
  return {{low, high},
          stored,
          is_finite(below) ? below : above,
          is_finite(above) ? above : below,
          narrow_low < low ? std::nextafter(narrow_low, INFINITY) : narrow_low,
          narrow_high > high ? std::nextafter(narrow_high, -INFINITY) : narrow_high};
}

}  // namespace highway_ext::histogram
