// Conv2dCuda: torch::nn::Conv2d on the instrumentable convolution, on the GPU or the CPU.
#pragma once

#include <torch/nn/modules/conv.h>

#include <memory>
#include <optional>
#include <ostream>
#include <string_view>

namespace highway_ext {

// Its parameters, options and archives are those of torch::nn::Conv2d. libtorch's `forward` is not
// virtual, so a call through a pointer to the base class runs libtorch's convolution.
class Conv2dCudaImpl : public torch::nn::Conv2dImpl {
 public:
  explicit Conv2dCudaImpl(const torch::nn::Conv2dOptions& conv_options);

  // The kernel's size comes first, and dilation before stride. `padding` may be torch::kSame or
  // torch::kValid. `padding_mode` is "zeros", "reflect", "replicate" or "circular", in any case.
  Conv2dCudaImpl(torch::ExpandingArray<2> kernel_size, int64_t in_channels, int64_t out_channels,
                 torch::nn::Conv2dOptions::padding_t padding, torch::ExpandingArray<2> dilation = 1,
                 torch::ExpandingArray<2> stride = 1, int64_t groups = 1,
                 std::string_view padding_mode = "zeros", bool bias = true);

  // input: [batch, in_channels, height, width] or [in_channels, height, width].
  at::Tensor forward(const at::Tensor& input);

  std::shared_ptr<torch::nn::Module> clone(
      const std::optional<at::Device>& device = std::nullopt) const override;

  void pretty_print(std::ostream& stream) const override;
};

TORCH_MODULE(Conv2dCuda);

}  // namespace highway_ext
