// A prepared block that a layer keeps from call to call, for as long as its sources stay the same.
#pragma once

#include <c10/core/Event.h>
#include <c10/util/SmallVector.h>

#include <string>
#include <vector>

#include "int8/ops.h"
#include "int8/watch.h"

namespace highway_ext::int8 {

// The weight, the bias, Requantization's values in their order, and then any others that the layer
// depends on. Those that are absent are null.
using Sources = c10::SmallVector<const at::Tensor*, 16>;

// The arguments of `prepare` that are not tensors.
struct Settings {
  std::vector<int64_t> stride, dilation;
  int64_t groups;
  at::ScalarType input_dtype;
  std::optional<at::ScalarType> residual_dtype, out_dtype;
  std::optional<std::string> activation;
  bool residual_last;
};

// Any thread may use it, in any stream. Nothing here makes the host wait.
class KeptBlock {
 public:
  // Starts to watch the sources, which must be plain, so construct it before they are read. `lent`
  // has Watch's argument for each source.
  KeptBlock(const Sources& sources, const std::vector<bool>& lent, Settings settings);
  KeptBlock(const KeptBlock&) = delete;
  ~KeptBlock();

  // Stores what the current stream has just prepared, and returns the block. If `earlier` is given,
  // its memory is overwritten and reused, so that a CUDA graph which reads it sees the new bytes.
  // Nothing is returned or kept if `prepared` is being traced or captured, and so has no values
  // yet.
  OptionalTensor fill(const at::Tensor& prepared, const KeptBlock* earlier);

  // Returns whether the current stream may use the block for these sources. If so, it records that
  // the stream does.
  bool serves(const Sources& sources);
  // Returns whether the sources are the same memory as before, whatever it holds now.
  bool is_of(const Sources& sources) const;
  // Whether a CUDA graph may read the block: one has captured it, and the sources still exist.
  bool is_in_a_graph() const;
  // Whether `serves` has seen that the work before `fill` has finished.
  bool has_settled() const { return !filled_; }

  // Returns what `prepare` would return, if some layer has kept it. A compiled layer calls that
  // operator every time. During a capture this finds nothing, so each replay reads the sources.
  static OptionalTensor find(const at::Tensor& weight, const OptionalTensor& bias,
                             const Window& window, at::ScalarType input_dtype,
                             std::optional<at::ScalarType> residual_dtype,
                             const Requantization& requantization);

 private:
  // If fewer sources are given than are watched, it tests only those.
  bool all_pass(const Sources& sources, bool (Watch::*test)(const at::Tensor&) const) const;
  bool joins_stream(bool capturing);

  std::vector<std::optional<Watch>> watches_;
  Settings settings_;
  const c10::StorageImpl* weight_storage_;
  at::Tensor block_;
  std::optional<c10::Event> filled_;
  std::optional<c10::Stream> latest_stream_;
  bool captured_ = false;
};

}  // namespace highway_ext::int8
