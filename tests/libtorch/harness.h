// A few lines of test runner. Each test runs on the CPU, and on the GPU if there is one.
#pragma once

#include <torch/cuda.h>
#include <torch/types.h>
#include <torch/utils.h>

#include <iostream>
#include <string>
#include <vector>

namespace harness {

struct Test {
  const char* name;
  void (*run)(torch::Device);
};

inline std::vector<Test> tests;

// Returns the exit status.
inline int run_all() {
  std::vector<torch::Device> devices{torch::kCPU};
  if (torch::cuda::is_available()) devices.emplace_back(torch::kCUDA, 0);
  int failures = 0;
  for (const torch::Device device : devices) {
    for (const Test& test : tests) {
      try {
        torch::manual_seed(0);
        test.run(device);
        std::cout << "passed " << test.name << " on " << device << '\n';
      } catch (const std::exception& error) {
        std::cout << "FAILED " << test.name << " on " << device << ": " << error.what() << '\n';
        ++failures;
      }
    }
  }
  return failures > 0 ? 1 : 0;
}

// Whether the shapes and dtypes are the same, and the values nearly so.
inline bool close(const torch::Tensor& a, const torch::Tensor& b) {
  return a.sizes() == b.sizes() && a.dtype() == b.dtype() && a.cpu().allclose(b.cpu(), 1e-9, 1e-9);
}

template <typename Call>
std::string error_of(const Call& call) {
  try {
    call();
  } catch (const c10::Error& error) {
    return error.what_without_backtrace();
  }
  return "no error";
}

}  // namespace harness

#define TEST(name)                                                                   \
  void name(torch::Device);                                                          \
  const auto name##_added = harness::tests.emplace_back(harness::Test{#name, name}); \
  void name([[maybe_unused]] torch::Device device)

#define EXPECT(...) TORCH_CHECK((__VA_ARGS__), "line ", __LINE__, ": ", #__VA_ARGS__)

#define EXPECT_ERROR(text, ...)                                                         \
  do {                                                                                  \
    const std::string error = harness::error_of([&] { __VA_ARGS__; });                  \
    TORCH_CHECK(error.find(text) != std::string::npos, "line ", __LINE__, ": ", error); \
  } while (false)
