#include "conv/settings.h"

#include <mutex>
#include <shared_mutex>

namespace highway_ext::conv {
namespace {

using Access = ScopedSettings::Access;

// Context's getters return a precision with its inheritance resolved, or throw when the old and new
// TF32 interfaces disagree, so what they return cannot be used to put the state back. An explicit
// instantiation may name private members, which gives us the stored values.
at::Float32Precision& stored_precision(at::Float32Op operation);
bool& stored_legacy_tf32();

template <auto kPrecisions, auto kLegacy>
struct StoredValues {
  friend at::Float32Precision& stored_precision(at::Float32Op operation) {
    return (at::globalContext().*kPrecisions).at({at::Float32Backend::CUDA, operation});
  }
  friend bool& stored_legacy_tf32() { return at::globalContext().*kLegacy; }
};

template struct StoredValues<&at::Context::fp32_precision, &at::Context::allow_tf32_cudnn>;

std::shared_mutex settings_lock;
// Held while waiting for the other, so that a stream of sharers cannot starve an exclusive call.
std::mutex turnstile;
// A tensor subclass or a dispatch mode may make one call inside another.
thread_local Access held = Access::kNone;

void take(Access wanted) {
  if (wanted == held) return;
  if (held == Access::kShared) settings_lock.unlock_shared();
  if (held == Access::kExclusive) settings_lock.unlock();
  if (wanted != Access::kNone) {
    const std::lock_guard<std::mutex> in_turn(turnstile);
    wanted == Access::kShared ? settings_lock.lock_shared() : settings_lock.lock();
  }
  held = wanted;
}

// The flags that differ from the settings.
CudnnFlags changes_for(const CudnnFlags& flags) {
  const at::Context& context = at::globalContext();
  const auto unless = [](std::optional<bool> flag, bool setting) {
    return flag == setting ? std::nullopt : flag;
  };
  return {unless(flags.benchmark, context.benchmarkCuDNN()),
          unless(flags.deterministic, context.deterministicCuDNN()),
          unless(flags.allow_tf32, context.allowTF32CuDNN(at::Float32Op::CONV))};
}

}  // namespace

ScopedSettings::ScopedSettings(const CudnnFlags& flags) : outer_access_(held) {
  if (held == Access::kNone) take(Access::kShared);
  const CudnnFlags changes = changes_for(flags);
  if (!changes.benchmark && !changes.deterministic && !changes.allow_tf32) return;
  take(Access::kExclusive);
  change(changes_for(flags));
}

ScopedSettings::~ScopedSettings() {
  at::Context& context = at::globalContext();
  if (benchmark_) context.setBenchmarkCuDNN(*benchmark_);
  if (deterministic_) context.setDeterministicCuDNN(*deterministic_);
  if (tf32_) store(*tf32_);
  take(outer_access_);
}

void ScopedSettings::change(const CudnnFlags& flags) {
  at::Context& context = at::globalContext();
  if (flags.benchmark) {
    benchmark_ = !*flags.benchmark;
    context.setBenchmarkCuDNN(*flags.benchmark);
  }
  if (flags.deterministic) {
    deterministic_ = !*flags.deterministic;
    context.setDeterministicCuDNN(*flags.deterministic);
  }
  if (flags.allow_tf32) {
    const bool allowed = *flags.allow_tf32;
    Tf32 tf32 = tf32_.emplace(stored_tf32());
    tf32.convolution = allowed ? at::Float32Precision::TF32 : at::Float32Precision::IEEE;
    // Reading cudnn.allow_tf32 throws unless all three agree. If they did, they go on agreeing.
    if (tf32.legacy != allowed && context.allowTF32CuDNN(at::Float32Op::RNN) != allowed) {
      tf32 = {tf32.convolution, tf32.convolution, allowed};
    }
    store(tf32);
  }
}

ScopedSettings::Tf32 ScopedSettings::stored_tf32() {
  return {stored_precision(at::Float32Op::CONV), stored_precision(at::Float32Op::RNN),
          stored_legacy_tf32()};
}

void ScopedSettings::store(const Tf32& tf32) {
  stored_precision(at::Float32Op::CONV) = tf32.convolution;
  stored_precision(at::Float32Op::RNN) = tf32.recurrence;
  stored_legacy_tf32() = tf32.legacy;
}

}  // namespace highway_ext::conv
