// Gives the CPU kernels torch's thread pool and allocator, by filling in common/cpu/runtime.h.
#include "common/cpu/runtime.h"

#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>
#include <pthread.h>

// This function is from OpenMP 5.0. It is a weak symbol because torch decides which OpenMP runtime
// is loaded, and an older one lacks it.
extern "C" [[gnu::weak]] int pause_openmp(int kind) __asm__("omp_pause_resource_all");

namespace highway_ext {
namespace {

void share_among_threads(int64_t begin, int64_t end, int64_t grain, Runtime::Visit visit,
                         const void* state) {
  at::parallel_for(begin, end, grain,
                   [&](int64_t first, int64_t last) { visit(state, first, last); });
}

std::shared_ptr<void> allocate_on_cpu(size_t bytes) {
  const auto owner = std::make_shared<c10::DataPtr>(c10::GetCPUAllocator()->allocate(bytes));
  return {owner, owner->get()};
}

// A forked child inherits GNU OpenMP's record of the parent's threads but not the threads, so its
// first parallel loop would wait for them for ever. Ending them before a fork avoids that. Each
// process starts new ones when it next needs them.
void end_idle_threads() {
  constexpr int kKeepSettings = 1;  // omp_pause_soft
  if (pause_openmp != nullptr) pause_openmp(kKeepSettings);
}

[[gnu::constructor]] void install_runtime() {
  pthread_atfork(end_idle_threads, nullptr, nullptr);
  runtime = {at::get_num_threads, share_among_threads, allocate_on_cpu};
}

}  // namespace
}  // namespace highway_ext
