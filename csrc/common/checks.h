// Argument checks that every family makes.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cctype>
#include <initializer_list>
#include <string>
#include <string_view>

namespace highway_ext {

inline bool all_within(at::IntArrayRef values, int64_t low, int64_t high) {
  return std::all_of(values.begin(), values.end(),
                     [&](int64_t value) { return value >= low && value <= high; });
}

// Multiplies in floating point, so that an overflow cannot wrap round to a size that is allowed.
inline double product_of(int64_t a, int64_t b, int64_t c) {
  return static_cast<double>(a) * static_cast<double>(b) * static_cast<double>(c);
}

// Returns the dtype's name as Python spells it.
inline std::string name_of(at::ScalarType dtype) {
  return c10::str("torch.", c10::getDtypeNames(dtype).first);
}

inline int checked_within(const char* caller, const char* name, int64_t value, int64_t low,
                          int64_t high) {
  TORCH_CHECK_VALUE(value >= low && value <= high, caller, ": ", name, " is ", value,
                    ", but a value from ", low, " to ", high, " is expected");
  return static_cast<int>(value);
}

// Returns the entry of `choices` that equals `given`, ignoring letter case.
inline std::string_view checked_choice(const char* caller, const char* name, std::string_view given,
                                       std::initializer_list<std::string_view> choices) {
  const auto* found = std::find_if(choices.begin(), choices.end(), [&](std::string_view choice) {
    return std::equal(given.begin(), given.end(), choice.begin(), choice.end(),
                      [](unsigned char a, char b) { return std::tolower(a) == b; });
  });
  TORCH_CHECK_VALUE(found != choices.end(), caller, ": ", name, " is '", given, "', but one of '",
                    c10::Join("', '", choices), "' is expected");
  return *found;
}

inline void check_dense(const char* caller, const char* name, const at::Tensor& tensor) {
  TORCH_CHECK_TYPE(tensor.defined(), caller, ": ", name, " is undefined, but a tensor is expected");
  TORCH_CHECK_TYPE(tensor.layout() == at::kStrided && !tensor.is_nested(), caller, ": ", name,
                   "'s layout is ", tensor.is_nested() ? "nested" : c10::str(tensor.layout()),
                   ", but a dense tensor is expected");
}

// Raises unless `suits` is true. `expected` describes the dtypes that are allowed, for the message.
inline void check_dtype(const char* caller, const char* name, const at::Tensor& tensor, bool suits,
                        const char* expected) {
  TORCH_CHECK_TYPE(suits, caller, ": ", name, "'s dtype is ", name_of(tensor.scalar_type()),
                   ", but ", expected, " is expected");
}

inline void check_dtype(const char* caller, const char* name, const at::Tensor& tensor,
                        at::ScalarType expected) {
  if (tensor.scalar_type() == expected) return;
  check_dtype(caller, name, tensor, /*suits=*/false, name_of(expected).c_str());
}

// Checks that the tensor has one of the four dtypes of Dtype.
inline void check_float(const char* caller, const char* name, const at::Tensor& tensor) {
  check_dtype(caller, name, tensor, tensor.is_floating_point() && tensor.element_size() > 1,
              "float16, bfloat16, float32 or float64");
}

inline void check_shape(const char* caller, const char* name, const at::Tensor& tensor,
                        at::IntArrayRef expected) {
  TORCH_CHECK_VALUE(tensor.sizes() == expected, caller, ": ", name, " has shape ", tensor.sizes(),
                    ", but ", expected, " is expected");
}

// Refuses a tensor on a device that this build has no kernels for.
inline void check_device(const char* caller, const char* name, const at::Tensor& tensor) {
#ifndef HIGHWAY_EXT_WITH_CUDA
  TORCH_CHECK(!tensor.is_cuda(), caller, ": ", name, " is on ", tensor.device(),
              ", but highway_ext was built for the CPU only");
#endif
  TORCH_CHECK_VALUE(tensor.is_cpu() || tensor.is_cuda(), caller, ": ", name, " is on ",
                    tensor.device(), ", but a CPU or CUDA device is expected");
}

inline void check_same_device(const char* caller, const char* name, at::Device device,
                              const char* other_name, at::Device other) {
  TORCH_CHECK_VALUE(device == other, caller, ": ", name, " is on ", device, ", but ", other_name,
                    " is on ", other);
}

inline void check_same_device(const char* caller, const char* name, const at::Tensor& tensor,
                              const char* other_name, const at::Tensor& other) {
  check_same_device(caller, name, tensor.device(), other_name, other.device());
}

}  // namespace highway_ext
