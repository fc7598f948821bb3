// Whoever writes to a storage first asks it for a mutable pointer, which runs a hook if it has one.
// Newer releases of torch take any hook. Older ones have only that of copy-on-write.
#pragma once

#include <ATen/core/Tensor.h>

namespace highway_ext::int8 {

// Sets a trap that the next such request springs, with no other effect. Returns false for shared
// or borrowed memory, which has other ways in.
bool set_trap(c10::StorageImpl& storage);
bool has_trap(const c10::StorageImpl& storage);

// For a whole, contiguous tensor. The result shares its memory until it is written to.
at::Tensor lazy_copy(const at::Tensor& tensor);

}  // namespace highway_ext::int8
