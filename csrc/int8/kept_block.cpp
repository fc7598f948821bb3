#include "int8/kept_block.h"

#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>

#include "common/dispatch.h"
#include "int8/write_traps.h"

namespace highway_ext::int8 {
namespace {

// The registry is never destroyed, so it outlives even a layer that ends with the process.
struct Registry {
  std::mutex mutex;  // also guards every KeptBlock and Watch
  std::unordered_multimap<const c10::StorageImpl*, KeptBlock*> by_weight;
};

Registry& registry() {
  static Registry& only = *new Registry;
  return only;
}

bool is_capturing([[maybe_unused]] at::Device device) {
#ifdef HIGHWAY_EXT_WITH_CUDA
  if (device.is_cuda()) return current_stream_is_capturing();
#endif
  return false;
}

// Unlike a plain query, this does not invalidate a capture that is under way.
bool has_happened(const c10::Event& event) {
#ifdef HIGHWAY_EXT_WITH_CUDA
  const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
#endif
  return event.query();
}

c10::Stream stream_of(at::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

}  // namespace

KeptBlock::KeptBlock(const Sources& sources, const std::vector<bool>& lent, Settings settings)
    : settings_(std::move(settings)),
      weight_storage_(sources.front()->storage().unsafeGetStorageImpl()) {
  const std::lock_guard lock(registry().mutex);
  std::vector<std::optional<Watch>> watches(sources.size());
  for (size_t i = 0; i < sources.size(); ++i) {
    if (sources[i] != nullptr) watches[i].emplace(*sources[i], lent.at(i));
  }
  registry().by_weight.emplace(weight_storage_, this);
  watches_ = std::move(watches);
}

KeptBlock::~KeptBlock() {
  const std::lock_guard lock(registry().mutex);
  auto& all = registry().by_weight;
  const auto [first, end] = all.equal_range(weight_storage_);
  all.erase(std::find_if(first, end, [&](const auto& entry) { return entry.second == this; }));
  watches_.clear();
}

OptionalTensor KeptBlock::fill(const at::Tensor& prepared, const KeptBlock* earlier) {
  if (!is_plain(prepared)) return std::nullopt;
  const c10::DeviceGuard device_guard(prepared.device());
  if (is_capturing(prepared.device())) return std::nullopt;
  at::Tensor block = prepared;
  const bool overwrites = earlier != nullptr && earlier->block_.sizes() == prepared.sizes();
  if (overwrites) {
    block = earlier->block_;
    // This writes by address. A write through the tensor would move it, if `find` gave out a copy.
    at::from_blob(bytes_of(block), block.sizes(), block.options()).copy_(prepared);
  }
  const std::lock_guard lock(registry().mutex);
  block_ = block;
  captured_ = overwrites && earlier->captured_;
  if (block.is_cuda()) {
    filled_.emplace(at::kCUDA).record(stream_of(block.device()));
    joins_stream(/*capturing=*/false);
  }
  return block;
}

bool KeptBlock::all_pass(const Sources& sources,
                         bool (Watch::*test)(const at::Tensor&) const) const {
  return sources.size() <= watches_.size() &&
         std::equal(sources.begin(), sources.end(), watches_.begin(),
                    [&](const at::Tensor* source, const std::optional<Watch>& watch) {
                      return source && watch ? ((*watch).*test)(*source) : !source && !watch;
                    });
}

bool KeptBlock::joins_stream(bool capturing) {
  const at::Device device = block_.device();
  if (filled_ && has_happened(*filled_)) filled_.reset();
  if (capturing) {
    captured_ = captured_ || !filled_;
    return !filled_;  // A graph cannot wait for work outside it.
  }
  const c10::Stream stream = stream_of(device);
  if (stream == latest_stream_) return true;
  if (filled_) filled_->block(stream);
  c10::impl::VirtualGuardImpl(device.type())
      .recordDataPtrOnStream(block_.storage().data_ptr(), stream);
  latest_stream_ = stream;
  return true;
}

bool KeptBlock::serves(const Sources& sources) {
  const std::lock_guard lock(registry().mutex);
  if (!block_.defined() || !all_pass(sources, &Watch::is_unchanged)) return false;
  if (block_.is_cpu()) return true;
  const c10::DeviceGuard device_guard(block_.device());
  return joins_stream(is_capturing(block_.device()));
}

bool KeptBlock::is_of(const Sources& sources) const { return all_pass(sources, &Watch::is_of); }

bool KeptBlock::is_in_a_graph() const {
  return captured_ && std::none_of(watches_.begin(), watches_.end(),
                                   [](const auto& watch) { return watch && watch->has_expired(); });
}

OptionalTensor KeptBlock::find(const at::Tensor& weight, const OptionalTensor& bias,
                               const Window& window, at::ScalarType input_dtype,
                               std::optional<at::ScalarType> residual_dtype,
                               const Requantization& requantization) {
  if (!is_plain(weight)) return std::nullopt;
  const Requantization& given = requantization;
  Sources sources{&weight, bias ? &*bias : nullptr};
  for (const Value* value :
       {&given.input_scale, &given.weight_scale, &given.output_scale, &given.residual_scale,
        &given.input_zero_point, &given.weight_zero_point, &given.output_zero_point,
        &given.residual_zero_point, &given.negative_slope, &given.curve_gain}) {
    if (value->number && !value->tensor) return std::nullopt;
    sources.push_back(value->tensor ? &*value->tensor : nullptr);
  }
  const auto matches = [&](const auto& entry) {
    const KeptBlock& kept = *entry.second;
    const Settings& own = kept.settings_;
    return kept.block_.defined() && window.stride.equals(own.stride) &&
           window.dilation.equals(own.dilation) && window.groups == own.groups &&
           input_dtype == own.input_dtype && residual_dtype == own.residual_dtype &&
           given.out_dtype == own.out_dtype && given.activation == own.activation &&
           given.residual_last == own.residual_last && kept.all_pass(sources, &Watch::is_unchanged);
  };

  const std::lock_guard lock(registry().mutex);
  const auto [first, end] =
      registry().by_weight.equal_range(weight.storage().unsafeGetStorageImpl());
  const auto found = std::find_if(first, end, matches);
  if (found == end) return std::nullopt;
  KeptBlock& kept = *found->second;
  const c10::DeviceGuard device_guard(weight.device());
  if (is_capturing(weight.device())) return std::nullopt;
  if (weight.is_cuda()) kept.joins_stream(/*capturing=*/false);
  // The caller may write to its result, as compiled code does when it uses the memory again.
  return lazy_copy(kept.block_);
}

}  // namespace highway_ext::int8
