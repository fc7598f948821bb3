// Tells whether a tensor's values may have changed, without reading a GPU's memory.
//
// Version counters miss `.data`, inference mode and NumPy, but a trap on the storage does not.
//
// No trap shows a write through a pointer that is already out, as it is for memory that is lent or
// shared with another process. On the host, such a tensor is compared with a copy, and so is a
// small one. On a GPU, it always counts as changed.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

namespace highway_ext::int8 {

// Whether it is dense, and has values in memory of its own: it is not fake, meta or a wrapper.
bool is_plain(const at::Tensor& tensor);

// This is not thread-safe: the caller must keep two threads from using any Watches at once.
class Watch {
 public:
  // The tensor must be plain. It is `lent` if anything else refers to it or to its storage.
  Watch(const at::Tensor& tensor, bool lent);

  // Whether it is the same view of the same memory.
  bool is_of(const at::Tensor& tensor) const;
  bool is_unchanged(const at::Tensor& tensor) const;
  bool has_expired() const { return storage_.expired(); }

 private:
  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  const void* data_;
  at::DimVector sizes_, strides_;
  at::ScalarType dtype_;
  int64_t version_;
  // The Watches of a storage share a count of its traps, since any of them may set the next.
  std::shared_ptr<uint64_t> traps_;
  uint64_t traps_seen_ = 0;
  std::vector<std::byte> copy_;
};

}  // namespace highway_ext::int8
