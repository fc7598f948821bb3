// Hands a tensor to another library, on the GPU that the caller names.
#include <ATen/DLConvertor.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <string>

#include "python/bindings.h"

#ifdef HIGHWAY_EXT_WITH_CUDA
#include <c10/cuda/CUDAFunctions.h>
#endif

namespace highway_ext {
namespace {

constexpr const char* kCaller = "to_dlpack_with_device_id";
constexpr const char* kUnused = "dltensor";  // A consumer renames the capsule, and then owns it.

std::string repr_of(py::handle value) { return py::repr(value); }

at::Tensor checked_tensor(py::handle value) {
  TORCH_CHECK_TYPE(THPVariable_Check(value.ptr()), kCaller, ": tensor's type is ",
                   repr_of(py::type::of(value)), ", but a Tensor is expected");
  const at::Tensor& tensor = THPVariable_Unpack(value.ptr());
  TORCH_CHECK_TYPE(!tensor.is_nested() && tensor.layout() == at::kStrided, kCaller,
                   ": tensor's layout is ",
                   tensor.is_nested() ? "nested" : repr_of(value.attr("layout")),
                   ", but a dense tensor is expected");
  TORCH_CHECK_TYPE(!tensor.is_quantized(), kCaller, ": tensor's dtype is ",
                   repr_of(value.attr("dtype")), ", but one that DLPack has is expected");
  TORCH_CHECK_VALUE(tensor.is_cpu() || tensor.is_cuda(), kCaller, ": tensor is on ",
                    tensor.device(), ", but a CPU or CUDA device is expected");
  TORCH_CHECK_TYPE(tensor.has_storage() && !tensor.key_set().has(c10::DispatchKey::Python), kCaller,
                   ": tensor is a ", repr_of(py::type::of(value)),
                   " that stands for other tensors, but one with memory of its own is expected");
  return tensor;
}

at::Device checked_device(py::handle id) {
  TORCH_CHECK_TYPE(PyIndex_Check(id.ptr()) != 0 && !py::isinstance<py::bool_>(id), kCaller,
                   ": device_id is ", repr_of(id), ", but an integer is expected");
  const Py_ssize_t index = PyNumber_AsSsize_t(id.ptr(), nullptr);  // It saturates.
  if (PyErr_Occurred()) throw py::error_already_set();
#ifdef HIGHWAY_EXT_WITH_CUDA
  const Py_ssize_t count{c10::cuda::device_count()};
  const char* why_none = "no GPU is available";
#else
  const Py_ssize_t count = 0;
  const char* why_none = "highway_ext was built for the CPU only";
#endif
  TORCH_CHECK_VALUE(count > 0, kCaller, ": device_id is ", repr_of(id), ", but ", why_none);
  TORCH_CHECK_VALUE(index >= 0 && index < count, kCaller, ": device_id is ", repr_of(id),
                    ", but a GPU from 0 to ", count - 1, " is expected");
  return {at::kCUDA, static_cast<c10::DeviceIndex>(index)};
}

// Returns the tensor itself if its memory holds its values on `device`. Otherwise it returns a
// copy, and waits until the copy is complete.
at::Tensor values_on(const at::Tensor& tensor, at::Device device) {
  const py::gil_scoped_release unlocked;
  at::Tensor data = tensor.detach();
  const bool lazy = data.is_neg() || data.is_conj() || data._is_zerotensor();
  if (!lazy && data.device() == device) return data;
  at::Tensor copy = (lazy ? data.clone() : data).to(device);
  // A capsule names no stream, so the caller would have no way to wait for this copy.
  c10::impl::VirtualGuardImpl(at::kCUDA).getStream(device).synchronize();
  return copy;
}

void free_unless_consumed(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, kUnused) == 0) return;
  const py::error_scope exception_in_flight;
  auto* managed = static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule, kUnused));
  managed->deleter(managed);
}

py::object to_capsule(py::handle tensor, py::handle device_id) {
  const at::Tensor source = checked_tensor(tensor);
  DLManagedTensor* managed = at::toDLPack(values_on(source, checked_device(device_id)));
  PyObject* capsule = PyCapsule_New(managed, kUnused, free_unless_consumed);
  if (!capsule) {
    managed->deleter(managed);
    throw py::error_already_set();
  }
  return py::reinterpret_steal<py::object>(capsule);
}

}  // namespace

void bind_dlpack_export(py::module_& module) {
  module.def(kCaller, &to_capsule, py::arg("tensor"), py::arg("device_id"),
             "A DLPack capsule of the tensor's values on that GPU. It shares the tensor's memory, "
             "in the order of torch's current stream, or else holds a copy that is complete.");
}

}  // namespace highway_ext
