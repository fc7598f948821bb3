// Runs a quantized model that AOTInductor has compiled, on a batch of images from a file.
//
// The file holds float32 values, [batch, channels, height, width]. The program prints each image's
// outputs on a line.
#include <ATen/ATen.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <filesystem>
#include <iostream>
#include <string>

int main(int count, char** arguments) try {
  if (count != 6) {
    std::cerr << "usage: run_quantized MODEL.pt2 IMAGES CHANNELS HEIGHT WIDTH\n";
    return 2;
  }
  const auto values =
      static_cast<int64_t>(std::filesystem::file_size(arguments[2]) / sizeof(float));
  const at::Tensor images =
      at::from_file(arguments[2], /*shared=*/false, values, at::kFloat)
          .view({-1, std::stoll(arguments[3]), std::stoll(arguments[4]), std::stoll(arguments[5])});

  torch::inductor::AOTIModelPackageLoader model(arguments[1]);
  const at::Device device(model.get_metadata().at("AOTI_DEVICE_KEY"));
  const at::Tensor outputs = model.run({images.to(device)}).at(0);

  const at::Tensor rows = outputs.flatten(1).to(at::kCPU, at::kFloat);
  const auto output = rows.accessor<float, 2>();
  std::cout.precision(9);
  for (int64_t image = 0; image < rows.size(0); ++image) {
    for (int64_t i = 0; i < rows.size(1); ++i) std::cout << output[image][i] << ' ';
    std::cout << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << "run_quantized: " << error.what() << '\n';
  return 1;
}
