// Detects writes to a storage. A writer first asks the storage for a mutable pointer, and that runs
// the storage's hook, which this file calls a *trap*. Newer releases of torch take any hook. Older
// ones have only the hook of copy-on-write.
#pragma once

#include <ATen/core/Tensor.h>

namespace highway_ext::int8 {

// Sets a trap, which the next request for a mutable pointer removes, with no other effect. Returns
// false for shared or borrowed memory, which can be written without such a request.
bool set_trap(c10::StorageImpl& storage);
bool has_trap(const c10::StorageImpl& storage);

// Returns a copy-on-write copy of a contiguous tensor that fills its storage.
at::Tensor lazy_copy(const at::Tensor& tensor);

}  // namespace highway_ext::int8
