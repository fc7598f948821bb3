// How the host starts the histogram kernels. The first five are those of cpu/kernels.h.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>

#include "common/cuda/device.h"
#include "histogram/args.h"

namespace highway_ext::histogram::cuda {

struct Context {
  cudaStream_t stream;
  Device device;
  // For tests: behave as if shared memory were tiny and the splitters unlucky, so that small
  // inputs reach the code for tables in global memory and for buckets that overflow.
  bool cramped;
  Allocate allocate_bytes;

  template <typename T>
  std::shared_ptr<T> allocate(size_t count) const {
    return std::static_pointer_cast<T>(allocate_bytes(count * sizeof(T)));
  }
};

void sort(const Samples& samples, const Sorted& sorted, const Context& context);
void match_exactly(const MatchArgs& args, const Context& context);

void count(const Samples& samples, const BinRule& rule, const Tally& tally, const Context& context);
void match_by_bins(const MatchArgs& args, const BinRule& rule, const Context& context);

void accumulate(const double* counts, int64_t rows, int64_t bins, double* cumulative,
                const Context& context);

// These assert what the host checks in values.cpp. There is at least one item to check.
void assert_int64(const Samples& samples, bool is_reference, const Context& context);
void assert_counts(const double* counts, int64_t rows, int64_t bins, const double* summary,
                   const Context& context);
void assert_demands(const Reference& reference, int64_t rows, const Demands& demands,
                    const Context& context);

}  // namespace highway_ext::histogram::cuda
