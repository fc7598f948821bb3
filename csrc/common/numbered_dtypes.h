// Our schemas declare a dtype as an int. Before torch 2.12, AOTInductor gives an operator's
// ScalarType argument the wrong value, such as int8 for uint8.
#pragma once

#include <c10/core/ScalarType.h>

#include <optional>

namespace highway_ext {
namespace numbered {

template <typename T>
struct Argument {
  using Type = T;
  static T from(T value) { return value; }
};

template <>
struct Argument<c10::ScalarType> {
  using Type = int64_t;
  static c10::ScalarType from(int64_t number) {
    TORCH_CHECK_VALUE(number >= 0 && number < static_cast<int64_t>(c10::ScalarType::Undefined),
                      "a dtype's number is ", number, ", but one of ScalarType's is expected");
    return static_cast<c10::ScalarType>(number);
  }
};

template <>
struct Argument<std::optional<c10::ScalarType>> {
  using Type = std::optional<int64_t>;
  static std::optional<c10::ScalarType> from(Type number) {
    return number ? std::optional(Argument<c10::ScalarType>::from(*number)) : std::nullopt;
  }
};

template <auto kFunction>
struct Adapter;

template <typename Result, typename... Arguments, Result (*kFunction)(Arguments...)>
struct Adapter<kFunction> {
  static Result call(typename Argument<Arguments>::Type... arguments) {
    return kFunction(Argument<Arguments>::from(arguments)...);
  }
};

}  // namespace numbered

// A kernel that takes an int wherever `kFunction` takes a dtype.
template <auto kFunction>
inline constexpr auto kWithNumberedDtypes = &numbered::Adapter<kFunction>::call;

}  // namespace highway_ext
