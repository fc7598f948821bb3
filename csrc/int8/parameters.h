// Checks the scales, zero points and bias, and brings them to where the kernels can read them.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include "int8/args.h"
#include "int8/checks.h"
#include "int8/ops.h"

namespace highway_ext::int8 {

// Owns whatever had to be converted or copied, so it must outlive the launch of `prepare`.
class Parameters {
 public:
  Parameters(const Checks& check, const Filter& filter, const at::Tensor& weight,
             const OptionalTensor& bias, Element input_type, std::optional<Element> residual_type,
             const Requantization& requantization);

  // In this filter, the flags have been set.
  const Filter& filter() const { return args_.filter; }
  Element output_type() const { return args_.quantization.output_type; }
  PrepareArgs args(const at::Tensor& prepared) const;

 private:
  struct ZeroPoint {
    ZeroPoints parameter;
    int distance;  // how far a value of its type can be from it, as far as the host knows
  };

  enum class Need : uint8_t { kRequired, kOptional, kRefused };

  // `when` ends the sentence that says why the scale is required or refused.
  Parameter<float> scale(const char* name, const Value& value, int channels, Need need,
                         const char* when);
  Parameter<float> slope(const Value& value, int channels, Activation activation);
  ZeroPoint zero_point(const char* name, const Value& value, int channels, Element type,
                       const char* owner);
  template <typename T, typename CheckOne>
  Parameter<T> read(const char* name, const Value& value, int channels, T absent,
                    const CheckOne& check_one);

  const Checks& check_;
  c10::SmallVector<at::Tensor, 4> owned_;
  PrepareArgs args_{};
};

}  // namespace highway_ext::int8
