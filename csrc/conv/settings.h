// Changes PyTorch's process-wide cuDNN settings for the length of one call.
#pragma once

#include <ATen/Context.h>

#include "include/highway_ext/conv.h"

namespace highway_ext::conv {

// While a ScopedSettings lives, each flag that was given replaces the user's setting.
//
// Calls that need no change run side by side. A call that needs a change runs alone, so that no
// other call mistakes its values for the user's. The caller must not hold Python's GIL, because the
// call that it waits for may need it.
class ScopedSettings {
 public:
  explicit ScopedSettings(const CudnnFlags& flags);
  ScopedSettings(const ScopedSettings&) = delete;
  ScopedSettings& operator=(const ScopedSettings&) = delete;
  ~ScopedSettings();

  enum class Access : uint8_t { kNone, kShared, kExclusive };

 private:
  void change(const CudnnFlags& flags);

  Access outer_access_;
  // The values to put back, for those that were changed.
  std::optional<bool> benchmark_, deterministic_, legacy_tf32_;
  std::optional<at::Float32Precision> convolution_, recurrence_;
};

}  // namespace highway_ext::conv
