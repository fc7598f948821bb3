#include "int8/timing.h"

#include <ATen/Context.h>

#include <utility>

namespace highway_ext::int8 {
namespace {

thread_local bool is_suspended = false;

}  // namespace

bool wants_timing() { return at::globalContext().benchmarkCuDNN() && !is_suspended; }

bool suspend_timing(bool suspended) { return std::exchange(is_suspended, suspended); }

}  // namespace highway_ext::int8
