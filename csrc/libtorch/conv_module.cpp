#include "include/highway_ext/conv_module.h"

#include <algorithm>
#include <array>
#include <sstream>
#include <string>

#include "include/highway_ext/conv.h"
#include "libtorch/arguments.h"

namespace highway_ext {
namespace {

using Sizes = torch::ExpandingArray<2>;
using torch::nn::Conv2dOptions;

constexpr libtorch::Arguments kCheck{"Conv2dCuda"};

Conv2dOptions::padding_mode_t mode_named(std::string_view given) {
  const std::string_view name = checked_choice(kCheck.caller, "padding_mode", given,
                                               {"zeros", "reflect", "replicate", "circular"});
  if (name == "reflect") return torch::kReflect;
  if (name == "replicate") return torch::kReplicate;
  if (name == "circular") return torch::kCircular;
  return torch::kZeros;
}

// Returns the mode's name, as at::pad takes it.
const char* name_of(const Conv2dOptions::padding_mode_t& mode) {
  if (std::holds_alternative<torch::enumtype::kReflect>(mode)) return "reflect";
  return std::holds_alternative<torch::enumtype::kReplicate>(mode) ? "replicate" : "circular";
}

void check_at_least(const char* name, at::IntArrayRef values, int64_t least) {
  TORCH_CHECK_VALUE(*std::min_element(values.begin(), values.end()) >= least, kCheck.caller, ": ",
                    name, " is ", c10::Join(" x ", values), ", but at least ", least,
                    " is expected");
}

// Checks the options first, because the base class would either make its weight from bad sizes or
// refuse them without naming the argument.
const Conv2dOptions& checked(const Conv2dOptions& options) {
  const int64_t inputs = options.in_channels(), outputs = options.out_channels();
  check_at_least("in_channels", inputs, 1);
  check_at_least("out_channels", outputs, 1);
  check_at_least("kernel_size", options.kernel_size(), 1);
  check_at_least("stride", options.stride(), 1);
  check_at_least("dilation", options.dilation(), 1);
  if (const auto* padding = std::get_if<Sizes>(&options.padding())) {
    check_at_least("padding", *padding, 0);
  }
  const int64_t groups = options.groups();
  TORCH_CHECK_VALUE(groups >= 1 && inputs % groups == 0 && outputs % groups == 0, kCheck.caller,
                    ": groups is ", groups, ", but a divisor of both in_channels (", inputs,
                    ") and out_channels (", outputs, ") is expected");
  TORCH_CHECK_VALUE(!std::holds_alternative<torch::enumtype::kSame>(options.padding()) ||
                        *options.stride() == *Sizes(1),
                    kCheck.caller, ": stride is ", c10::Join(" x ", *options.stride()),
                    ", but padding 'same' expects a stride of 1");
  return options;
}

// Returns the left, right, top and bottom padding. The base class's own list cannot be used, since
// it has the two axes swapped for "same".
std::array<int64_t, 4> sides_of(const torch::nn::detail::ConvNdOptions<2>& options) {
  if (const auto* padding = std::get_if<Sizes>(&options.padding())) {
    const auto [y, x] = **padding;
    return {x, x, y, y};
  }
  if (std::holds_alternative<torch::enumtype::kValid>(options.padding())) return {};
  const auto total = [&](size_t axis) {
    return (options.kernel_size()->at(axis) - 1) * options.dilation()->at(axis);
  };
  return {total(1) / 2, (total(1) + 1) / 2, total(0) / 2, (total(0) + 1) / 2};
}

}  // namespace

Conv2dCudaImpl::Conv2dCudaImpl(const Conv2dOptions& conv_options)
    : Conv2dImpl(checked(conv_options)) {}

Conv2dCudaImpl::Conv2dCudaImpl(Sizes kernel_size, int64_t in_channels, int64_t out_channels,
                               Conv2dOptions::padding_t padding, Sizes dilation, Sizes stride,
                               int64_t groups, std::string_view padding_mode, bool bias)
    : Conv2dCudaImpl(Conv2dOptions(in_channels, out_channels, kernel_size)
                         .padding(padding)
                         .dilation(dilation)
                         .stride(stride)
                         .groups(groups)
                         .padding_mode(mode_named(padding_mode))
                         .bias(bias)) {}

at::Tensor Conv2dCudaImpl::forward(const at::Tensor& input) {
  TORCH_CHECK_VALUE(input.defined(), kCheck.caller,
                    ": input is undefined, but a tensor is expected");
  const auto convolve = [&](const at::Tensor& images, const auto& padding) {
    return highway_ext::conv2d(images, weight, bias.defined() ? std::optional(bias) : std::nullopt,
                               options.stride(), padding, options.dilation(), options.groups());
  };
  // An input of the wrong rank is not padded, so that the convolution reports the error.
  const bool paddable = input.dim() == 3 || input.dim() == 4;
  if (paddable && !std::holds_alternative<torch::enumtype::kZeros>(options.padding_mode())) {
    return convolve(at::pad(input, sides_of(options), name_of(options.padding_mode())), Sizes(0));
  }
  if (std::holds_alternative<torch::enumtype::kSame>(options.padding())) {
    return convolve(input, std::string_view("same"));
  }
  const auto* padding = std::get_if<Sizes>(&options.padding());
  return convolve(input, padding ? *padding : Sizes(0));
}

std::shared_ptr<torch::nn::Module> Conv2dCudaImpl::clone(
    const std::optional<at::Device>& device) const {
  // The inherited clone is a plain Conv2d, but holds all the state that there is.
  auto copy = std::make_shared<Conv2dCudaImpl>(*this);
  static_cast<Conv2dImpl&>(*copy) = static_cast<Conv2dImpl&>(*Conv2dImpl::clone(device));
  return copy;
}

void Conv2dCudaImpl::pretty_print(std::ostream& stream) const {
  std::ostringstream inherited;
  Conv2dImpl::pretty_print(inherited);
  const std::string text = inherited.str();
  stream << "highway_ext::Conv2dCuda" << text.substr(text.find('('));
}

}  // namespace highway_ext
