// Classifies digits with the CNN that train_digits.py has trained: `classify_digits FILE`.
//
// It is a short program for NVBitFI to start once for each fault. It prints the classes, and
// writes the scores' bytes to scores.bin. Only the model's own kernels run on the GPU.
#include <highway_ext/conv_module.h>
#include <torch/torch.h>

#include <fstream>
#include <iostream>
#include <iterator>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

using Tensors = c10::Dict<c10::IValue, c10::IValue>;

// Reads a plain dict of tensors that Python's torch.save has written.
Tensors read_tensors(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot open " + path);
  const std::vector<char> bytes{std::istreambuf_iterator<char>(file), {}};
  return torch::pickle_load(bytes).toGenericDict();
}

torch::Tensor tensor_named(const Tensors& tensors, const std::string& name) {
  if (!tensors.contains(name)) throw std::runtime_error("the file has no tensor named " + name);
  return tensors.at(name).toTensor();
}

// A Sequential names its parameters as Python's does.
void load_parameters(torch::nn::Module& model, const Tensors& tensors) {
  for (auto& parameter : model.named_parameters()) {
    const torch::Tensor stored = tensor_named(tensors, parameter.key());
    TORCH_CHECK(stored.sizes() == parameter->sizes(), parameter.key(), " has shape ",
                stored.sizes(), ", but ", parameter->sizes(), " is expected");
    parameter->copy_(stored);
  }
}

highway_ext::Conv2dCuda convolution(int64_t inputs, int64_t outputs, int64_t size) {
  return highway_ext::Conv2dCuda(torch::nn::Conv2dOptions(inputs, outputs, size));
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw std::runtime_error("usage: classify_digits FILE");
  const torch::NoGradGuard no_grad;
  const torch::Device device = torch::cuda::is_available() ? torch::kCUDA : torch::kCPU;
  const Tensors tensors = read_tensors(argv[1]);

  torch::nn::Sequential model(convolution(1, 16, 3), torch::nn::ReLU(), convolution(16, 32, 3),
                              torch::nn::ReLU(), convolution(32, 10, 4), torch::nn::Flatten());
  load_parameters(*model, tensors);
  model->to(device);
  const torch::Tensor pictures = tensor_named(tensors, "pictures").to(device);
  const torch::Tensor scores = model->forward(pictures).cpu().contiguous();

  std::ofstream file("scores.bin", std::ios::binary);
  file.write(static_cast<const char*>(scores.const_data_ptr()),
             static_cast<std::streamsize>(scores.nbytes()));
  if (!file.flush()) throw std::runtime_error("cannot write scores.bin");

  const torch::Tensor classes = scores.argmax(1);
  std::cout << "classes";
  for (int64_t i = 0; i < classes.size(0); ++i) std::cout << ' ' << classes[i].item<int64_t>();
  std::cout << "\nfinite " << std::boolalpha << scores.isfinite().all().item<bool>() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
