#include "int8/watch.h"

#include <ATen/EmptyTensor.h>

#include <cstring>
#include <unordered_map>

#include "common/tensors.h"
#include "int8/write_traps.h"

namespace highway_ext::int8 {
namespace {

// Comparing this many bytes takes a fraction of a microsecond.
constexpr size_t kAlwaysCompared = 8 << 10;

int64_t version_of(const at::Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

// A Watch's weak pointer keeps the storage's address from being used again.
std::shared_ptr<uint64_t> traps_of(const c10::StorageImpl* storage) {
  static auto& all = *new std::unordered_map<const c10::StorageImpl*, std::weak_ptr<uint64_t>>;
  if (auto known = all[storage].lock()) return known;
  const auto forget = [storage](const uint64_t* count) {
    all.erase(storage);
    delete count;
  };
  std::shared_ptr<uint64_t> traps(new uint64_t{0}, forget);
  all[storage] = traps;
  return traps;
}

}  // namespace

bool is_plain(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kWrappers{c10::DispatchKey::Python,
                                          c10::DispatchKey::Functionalize,
                                          c10::DispatchKey::FuncTorchGradWrapper,
                                          c10::DispatchKey::FuncTorchBatched,
                                          c10::DispatchKey::Negative,
                                          c10::DispatchKey::ZeroTensor};
  return !tensor.key_set().has_any(kWrappers) && (tensor.is_cpu() || tensor.is_cuda()) &&
         tensor.has_storage() && !tensor.is_nested();
}

Watch::Watch(const at::Tensor& tensor, bool lent)
    : storage_(tensor.storage().getWeakStorageImpl()),
      data_(tensor.const_data_ptr()),
      sizes_(tensor.sizes()),
      strides_(tensor.strides()),
      dtype_(tensor.scalar_type()),
      version_(version_of(tensor)) {
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  const size_t bytes = at::detail::computeStorageNbytes(sizes_, strides_, tensor.itemsize());
  if (tensor.is_cuda() || bytes > kAlwaysCompared) {
    const std::shared_ptr<uint64_t> traps = traps_of(&storage);
    if (!has_trap(storage) && !lent && set_trap(storage)) ++*traps;
    if (has_trap(storage)) {
      traps_ = traps;
      traps_seen_ = *traps;
    }
  }
  if (!traps_ && tensor.is_cpu()) copy_.assign(bytes_of(tensor), bytes_of(tensor) + bytes);
}

bool Watch::is_of(const at::Tensor& tensor) const {
  return is_plain(tensor) &&
         tensor.storage().unsafeGetStorageImpl() == storage_._unsafe_get_target() &&
         tensor.const_data_ptr() == data_ && tensor.scalar_type() == dtype_ &&
         tensor.sizes().equals(sizes_) && tensor.strides().equals(strides_);
}

bool Watch::is_unchanged(const at::Tensor& tensor) const {
  if (!is_of(tensor)) return false;
  if (!traps_) return !copy_.empty() && std::memcmp(copy_.data(), data_, copy_.size()) == 0;
  // The version shows a write that was under way in another thread when the watch began.
  return has_trap(*storage_._unsafe_get_target()) && *traps_ == traps_seen_ &&
         version_of(tensor) == version_;
}

}  // namespace highway_ext::int8
