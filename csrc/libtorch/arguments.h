// Checks and resolves a C++ caller's tensors, as Python and the dispatcher do for a Python caller.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>

#include <optional>

#include "common/checks.h"

namespace highway_ext::libtorch {

// Every error message starts with `caller`.
struct Arguments {
  const char* caller;

  // Refuses a tensor that autograd tracks, because these operators' derivatives are in Python.
  at::Tensor tensor(const char* name, const at::Tensor& given) const {
    TORCH_CHECK_VALUE(given.defined(), caller, ": ", name,
                      " is undefined, but a tensor is expected");
    check_dense(caller, name, given);
    TORCH_CHECK(!(given.requires_grad() && c10::GradMode::is_enabled()), caller, ": ", name,
                " requires grad, but this function has no derivative in C++. Detach the tensor, "
                "or call the function under torch::NoGradGuard.");
    TORCH_CHECK(!given._fw_grad(/*level=*/0).defined(), caller, ": ", name,
                " has a forward-mode tangent, but this function has no derivative in C++");
    return given.resolve_neg();
  }

  std::optional<at::Tensor> optional_tensor(const char* name, const at::Tensor& given) const {
    return given.defined() ? std::optional(tensor(name, given)) : std::nullopt;
  }
};

}  // namespace highway_ext::libtorch
