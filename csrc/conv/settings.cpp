#include "conv/settings.h"

#include <pthread.h>
#include <torch/version.h>

#include <mutex>
#include <shared_mutex>

namespace highway_ext::conv {
namespace {

using Access = ScopedSettings::Access;

// float32Precision resolves inheritance, so what it returns cannot be used to put a setting back.
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 16

at::Float32Precision stored_precision(at::Float32Op operation) {
  return at::globalContext().rawFloat32Precision(at::Float32Backend::CUDA, operation);
}

void store_precision(at::Float32Op operation, at::Float32Precision precision) {
  at::globalContext().setFloat32Precision(at::Float32Backend::CUDA, operation, precision);
}

#else

// Earlier releases have no getter for the stored value, so this reads the private member, which an
// explicit instantiation is allowed to name. Those releases are frozen, so its name cannot change.
at::Float32Precision& stored_precision(at::Float32Op operation);

template <auto kPrecisions>
struct StoredPrecisions {
  friend at::Float32Precision& stored_precision(at::Float32Op operation) {
    return (at::globalContext().*kPrecisions).at({at::Float32Backend::CUDA, operation});
  }
};

template struct StoredPrecisions<&at::Context::fp32_precision>;

void store_precision(at::Float32Op operation, at::Float32Precision precision) {
  stored_precision(operation) = precision;
}

#endif

// Returns whether cudnn.allow_tf32 can be read. Reading throws unless it matches both precisions.
bool is_legacy_tf32_readable() {
  const at::Context& context = at::globalContext();
  if (context.allowTF32CuDNN(at::Float32Op::CONV) != context.allowTF32CuDNN(at::Float32Op::RNN)) {
    return false;
  }
  try {
    context.allowTF32CuDNN();
    return true;
  } catch (const c10::Error&) {
    return false;
  }
}

std::shared_mutex settings_lock;
// This is held while waiting for settings_lock, so that many readers cannot starve a writer.
std::mutex turnstile;
// A tensor subclass or a dispatch mode may make one call inside another.
thread_local Access held = Access::kNone;

// The threads that held the locks do not exist in a forked child.
[[gnu::constructor]] void renew_locks_after_fork() {
  pthread_atfork(nullptr, nullptr, [] {
    new (&settings_lock) std::shared_mutex;
    new (&turnstile) std::mutex;
    held = Access::kNone;
  });
}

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

// Returns the flags that differ from the current settings.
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
  if (legacy_tf32_) context.setAllowTF32CuDNN(*legacy_tf32_);
  if (convolution_) store_precision(at::Float32Op::CONV, *convolution_);
  if (recurrence_) store_precision(at::Float32Op::RNN, *recurrence_);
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
    convolution_ = stored_precision(at::Float32Op::CONV);
    if (is_legacy_tf32_readable()) {  // Keep it readable. Its setter also sets both precisions.
      recurrence_ = stored_precision(at::Float32Op::RNN);
      legacy_tf32_ = !allowed;
      context.setAllowTF32CuDNN(allowed);
    }
    const auto precision = allowed ? at::Float32Precision::TF32 : at::Float32Precision::IEEE;
    store_precision(at::Float32Op::CONV, precision);
    if (recurrence_) store_precision(at::Float32Op::RNN, precision);
  }
}

}  // namespace highway_ext::conv
