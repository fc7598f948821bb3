#include "int8/write_traps.h"

#include <ATen/ops/_lazy_clone.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/COW.h>

#include "common/tensors.h"

namespace highway_ext::int8 {

// In the releases that take any hook, copy-on-write moves a GPU's memory and refuses CUDA graphs,
// so it cannot be the trap there.
#if __has_include(<c10/core/StorageMaterializer.h>)

bool set_trap(c10::StorageImpl& storage) {
  if (storage.has_materializer() || !c10::impl::cow::has_simple_data_ptr(storage)) return false;
  storage.set_materializer([](c10::StorageImpl* /*storage*/) {});
  return true;
}

bool has_trap(const c10::StorageImpl& storage) {
  return storage.has_materializer() && !c10::impl::cow::is_cow_data_ptr(storage.data_ptr());
}

at::Tensor lazy_copy(const at::Tensor& tensor) {
  const auto hold = [tensor](void* /*data*/) {};
  at::Tensor copy = at::from_blob(bytes_of(tensor), tensor.sizes(), hold, tensor.options());
  copy.storage().unsafeGetStorageImpl()->set_materializer([](c10::StorageImpl* storage) {
    const at::Tensor own =
        at::from_blob(const_cast<void*>(storage->data()), static_cast<int64_t>(storage->nbytes()),
                      at::dtype(at::kByte).device(storage->device()))
            .clone();
    storage->set_data_ptr_noswap(own.storage().set_data_ptr({nullptr, storage->device()}));
  });
  return copy;
}

#else

// The clone is dropped at once, so a write has nothing to copy.
bool set_trap(c10::StorageImpl& storage) {
  return static_cast<bool>(c10::impl::cow::lazy_clone_storage(storage));
}

bool has_trap(const c10::StorageImpl& storage) {
  return c10::impl::cow::is_cow_data_ptr(storage.data_ptr());
}

at::Tensor lazy_copy(const at::Tensor& tensor) { return at::_lazy_clone(tensor); }

#endif

}  // namespace highway_ext::int8
