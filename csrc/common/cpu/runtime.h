// Threads and memory for the CPU kernels.
//
// Both come from torch. The kernels' library is not rebuilt when torch changes, so it cannot link
// to torch. It calls through function pointers instead, which common/runtime.cpp sets at load time.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>

namespace highway_ext {

struct Runtime {
  using Visit = void (*)(const void* state, int64_t begin, int64_t end);

  int (*thread_count)();
  void (*parallel_for)(int64_t begin, int64_t end, int64_t grain, Visit visit, const void* state);
  // The memory starts on a cache line, and is not initialised.
  std::shared_ptr<void> (*allocate)(size_t bytes);
};

extern Runtime runtime;

inline int thread_count() { return runtime.thread_count(); }

// Returns how many threads to use for work that is enough to keep `shares` threads busy.
inline int threads_worth(double shares) {
  return static_cast<int>(std::clamp<double>(shares, 1, thread_count()));
}

// Does what at::parallel_for does.
template <typename Function>
void parallel_for(int64_t begin, int64_t end, int64_t grain, const Function& function) {
  const auto visit = [](const void* state, int64_t first, int64_t last) {
    (*static_cast<const Function*>(state))(first, last);
  };
  runtime.parallel_for(begin, end, grain, visit, &function);
}

}  // namespace highway_ext
