// Opens another library's capsule. torch's own reader aborts on a negative stride, and does not
// say whether the memory may be written.
#include <ATen/DLConvertor.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "python/bindings.h"

#ifdef HIGHWAY_EXT_WITH_CUDA
#include <c10/cuda/CUDAException.h>
#endif

namespace highway_ext {
namespace {

// The result has three parts: a view with no negative stride, the dimensions that were reversed to
// make that view, and whether a write reaches the producer's array. The last is absent for an
// unversioned capsule, which does not say.
using Opened = std::tuple<at::Tensor, std::vector<int64_t>, std::optional<bool>>;

template <typename... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw py::buffer_error(c10::str(parts...));
}

at::Device device_of(DLDevice device) {
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return at::kCPU;
  if (device.device_type == kDLCUDA || device.device_type == kDLCUDAManaged) {
    return {at::kCUDA, static_cast<c10::DeviceIndex>(device.device_id)};
  }
  refuse("its device type is ", static_cast<int>(device.device_type),
         ", but CPU or CUDA memory is expected");
}

at::ScalarType dtype_of(DLDataType dtype) {
  try {
    return at::toScalarType(dtype);
  } catch (const c10::Error&) {
    refuse("its dtype has code ", int{dtype.code}, ", ", int{dtype.bits}, " bits and ", dtype.lanes,
           " lanes, but one that torch has is expected");
  }
}

// Some releases of CuPy divide a negative stride in bytes as if it were unsigned. Multiplying in
// the same way undoes that, and changes no other stride.
int64_t signed_stride(int64_t stride, int64_t itemsize) {
  const uint64_t bytes = static_cast<uint64_t>(stride) * static_cast<uint64_t>(itemsize);
  return static_cast<int64_t>(bytes) / itemsize;
}

struct Layout {
  std::vector<int64_t> strides;  // none is negative
  std::vector<int64_t> reversed;
  int64_t start = 0;  // the lowest element, counted from the first
};

Layout layout_of(at::IntArrayRef sizes, const int64_t* strides, int64_t itemsize) {
  constexpr double kMostBytes = 0x1p62;
  const bool empty = std::find(sizes.begin(), sizes.end(), 0) != sizes.end();
  Layout layout{std::vector<int64_t>(sizes.size()), {}};
  double count = 1, span = 1;  // in elements; a double cannot overflow here
  int64_t packed = 1;
  for (auto d = static_cast<int64_t>(sizes.size()) - 1; d >= 0; --d) {
    const bool matters = strides != nullptr && !empty && sizes[d] > 1;
    const int64_t stride = matters ? signed_stride(strides[d], itemsize) : packed;
    const auto extent = static_cast<double>(std::max<int64_t>(sizes[d], 1));
    count *= extent;
    span += (extent - 1) * std::abs(static_cast<double>(stride));
    if (sizes[d] < 0 || std::max(count, span) * static_cast<double>(itemsize) > kMostBytes) {
      refuse("its dimension ", d, " has size ", sizes[d], " and stride ", stride,
             ", but an array that fits in memory is expected");
    }
    packed *= std::max<int64_t>(sizes[d], 1);
    layout.strides[d] = std::abs(stride);
    if (stride < 0) {
      layout.reversed.push_back(d);
      layout.start += (sizes[d] - 1) * stride;
    }
  }
  return layout;
}

// The view keeps `owner` for as long as its storage lives.
Opened view_of(const DLTensor& array, const std::shared_ptr<void>& owner,
               std::optional<bool> writable) {
  const at::Device device = device_of(array.device);
  const at::ScalarType dtype = dtype_of(array.dtype);
  const auto itemsize = static_cast<int64_t>(c10::elementSize(dtype));
  if (array.ndim < 0) refuse("its rank is ", array.ndim, ", but at least 0 is expected");
  const at::IntArrayRef sizes(array.shape, array.ndim);
  const Layout layout = layout_of(sizes, array.strides, itemsize);
  if (array.data == nullptr && std::count(sizes.begin(), sizes.end(), 0) == 0) {
    refuse("its address is null, but only an empty array's may be");
  }
  char* data = static_cast<char*>(array.data) + array.byte_offset + layout.start * itemsize;
  if (reinterpret_cast<uintptr_t>(data) % itemsize != 0) {
    refuse("its address is ", static_cast<void*>(data), ", but a multiple of ", itemsize,
           " is expected");
  }
  const auto keep = [owner](void*) {};
  return {at::from_blob(data, sizes, layout.strides, keep, at::device(device).dtype(dtype), device),
          layout.reversed, writable};
}

// Takes ownership of the capsule's tensor. Returns null if the capsule is used or of another kind.
template <typename Managed>
std::shared_ptr<Managed> consume(py::handle capsule, const char* unused, const char* used) {
  if (PyCapsule_IsValid(capsule.ptr(), unused) == 0) return nullptr;
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), unused));
  PyCapsule_SetName(capsule.ptr(), used);
  return {managed, [](Managed* finished) {
            if (!finished->deleter || Py_IsInitialized() == 0) return;
            const py::gil_scoped_acquire locked;  // Not every deleter takes the GIL itself.
            finished->deleter(finished);
          }};
}

Opened open_capsule(py::handle capsule) {
  if (const auto classic = consume<DLManagedTensor>(capsule, "dltensor", "used_dltensor")) {
    return view_of(classic->dl_tensor, classic, std::nullopt);
  }
  const auto managed =
      consume<DLManagedTensorVersioned>(capsule, "dltensor_versioned", "used_dltensor_versioned");
  if (!managed) {
    refuse("it gave ", std::string(py::repr(capsule)), ", but an unused capsule is expected");
  }
  if (managed->version.major != 1) {
    refuse("its major version is ", managed->version.major, ", but 1 is expected");
  }
  constexpr uint64_t kNoWrites = DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED;
  return view_of(managed->dl_tensor, managed, (managed->flags & kNoWrites) == 0);
}

// Without this, a wait in this thread would invalidate a CUDA graph that another is capturing.
void ignore_captures_in_this_thread() {
#ifdef HIGHWAY_EXT_WITH_CUDA
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  C10_CUDA_CHECK(cudaThreadExchangeStreamCaptureMode(&mode));
#endif
}

}  // namespace

void bind_dlpack_import(py::module_& module) {
  module.def("_open_capsule", &open_capsule);
  module.def("_ignore_captures_in_this_thread", &ignore_captures_in_this_thread);
}

}  // namespace highway_ext
