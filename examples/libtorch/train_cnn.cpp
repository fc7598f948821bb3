// Trains a small CNN of Conv2dCuda layers to tell which way the stripes in a noisy picture run.
#include <highway_ext/conv_module.h>
#include <torch/torch.h>

#include <cmath>
#include <iostream>

namespace {

constexpr int64_t kSize = 16, kDirections = 4, kBatch = 32, kSteps = 100;

struct Batch {
  torch::Tensor pictures;    // [count, 1, kSize, kSize]
  torch::Tensor directions;  // [count], in eighths of a turn
};

Batch draw(int64_t count, torch::Device device) {
  const torch::Tensor directions = torch::randint(kDirections, {count}, torch::kLong);
  const torch::Tensor angles = directions.view({count, 1, 1, 1}) * (M_PI / kDirections);
  const torch::Tensor x = torch::arange(kSize), y = x.unsqueeze(1);
  const torch::Tensor phases = torch::rand_like(angles) * (2 * M_PI);
  const torch::Tensor stripes = torch::sin(x * angles.cos() + y * angles.sin() + phases);
  return {(stripes + torch::randn_like(stripes)).to(device), directions.to(device)};
}

}  // namespace

int main() try {
  torch::manual_seed(0);
  const torch::Device device = torch::cuda::is_available() ? torch::kCUDA : torch::kCPU;

  torch::nn::Sequential model(
      highway_ext::Conv2dCuda(torch::nn::Conv2dOptions(1, 8, 3).padding(torch::kSame)),
      torch::nn::ReLU(),
      highway_ext::Conv2dCuda(/*kernel_size=*/3, /*in_channels=*/8, /*out_channels=*/16,
                              /*padding=*/1, /*dilation=*/1, /*stride=*/2),
      torch::nn::ReLU(), torch::nn::AdaptiveAvgPool2d(1), torch::nn::Flatten(),
      torch::nn::Linear(16, kDirections));
  model->to(device);
  std::cout << model << "\ntraining on " << device << '\n';

  torch::optim::Adam optimizer(model->parameters(), /*lr=*/0.01);
  for (int64_t step = 1; step <= kSteps; ++step) {
    const Batch batch = draw(kBatch, device);
    const torch::Tensor loss =
        torch::nn::functional::cross_entropy(model->forward(batch.pictures), batch.directions);
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
    if (step % 20 == 0) std::cout << "step " << step << ": loss " << loss.item<float>() << '\n';
  }

  const torch::NoGradGuard no_grad;
  const Batch held_out = draw(512, device);
  const torch::Tensor right = model->forward(held_out.pictures).argmax(1) == held_out.directions;
  std::cout << "held-out accuracy " << right.to(torch::kFloat).mean().item<float>() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
