// The consumers' main loop, which multiplies what the producers load.
#pragma once

#include "int8/cuda/hopper_block.cuh"
#include "int8/cuda/integer_wgmma.cuh"

namespace highway_ext::int8::cuda::hopper {

#if HIGHWAY_HAS_HOPPER

template <typename C, bool kSigned, int kChunk>
__device__ __forceinline__ void multiply_step(Sums<C>& sums, uint32_t strip, uint32_t weights,
                                              bool adds) {
  using Matrix = ptx::SwizzledMatrix<kChunk>;
#pragma unroll
  for (int byte = 0; byte < kChunk; byte += 32) {
    ptx::wgmma_int8<kSigned, C::kColumns>(sums, Matrix{strip} + byte, Matrix{weights} + byte,
                                          byte > 0 || adds);
  }
}

// Computes an M tile's sums while the weights stream in. A step's slots are released once the next
// step's wgmmas have been issued.
template <typename C, bool kSigned, int kChunk>
__device__ __forceinline__ void multiply_streamed(const Params& params, Rings& rings,
                                                  Sums<C>& sums) {
  const uint32_t tap_vectors = params.problem.filter.dilation.x * (kChunk / kVectorBytes);
  uint32_t last_strip = 0, last_weights = 0;
  bool adds = false;
  int strips = params.plan.strips;
#pragma unroll 1
  do {
    rings.strips.wait_until_full();
    uint32_t pixels = rings.strips.data();
    int tap = 0;
#pragma unroll 1
    do {
      rings.weights.wait_until_full();
      ptx::wgmma_fence();
      multiply_step<C, kSigned, kChunk>(sums, pixels, rings.weights.data(), adds);
      ptx::wgmma_commit_group();
      ptx::wgmma_wait_group<1>();
      if (adds) release(last_weights);
      if (adds && tap == 0) release(last_strip);
      last_weights = rings.weights.slot();
      rings.weights.advance();
      pixels += tap_vectors;
      adds = true;
    } while (++tap < params.plan.strip_taps);
    last_strip = rings.strips.slot();
    rings.strips.advance();
  } while (--strips > 0);
  ptx::wgmma_wait_group<0>();
  release(last_weights);
  release(last_strip);
}

// The same when all the weights are resident, so a whole strip's wgmmas can be in flight at once.
template <typename C, bool kSigned, int kChunk>
__device__ __forceinline__ void multiply_resident(const Params& params, Rings& rings,
                                                  Sums<C>& sums) {
  const uint32_t tap_vectors = params.problem.filter.dilation.x * (kChunk / kVectorBytes);
  uint32_t weights = rings.weights.data(), last_strip = 0;
  bool adds = false;
#pragma unroll 1
  for (int strip = 0; strip < params.plan.strips; ++strip) {
    rings.strips.wait_until_full();
    uint32_t pixels = rings.strips.data();
    int taps = params.plan.strip_taps;
#pragma unroll 1
    do {
      ptx::wgmma_fence();
      multiply_step<C, kSigned, kChunk>(sums, pixels, weights, adds);
      ptx::wgmma_commit_group();
      pixels += tap_vectors;
      weights += C::kColumns * kChunk / kVectorBytes;
      adds = true;
    } while (--taps > 0);
    ptx::wgmma_wait_group<1>();
    if (strip > 0) release(last_strip);
    last_strip = rings.strips.slot();
    rings.strips.advance();
  }
  ptx::wgmma_wait_group<0>();
  release(last_strip);
}

template <typename C>
__device__ __forceinline__ void multiply(const Params& params, Rings& rings, bool resident,
                                         Sums<C>& sums) {
  dispatch_flag(params.problem.has_signed_input(), [&](auto is_signed) {
    const auto run = [&](auto chunk) {
      constexpr bool kSigned = decltype(is_signed)::value;
      resident ? multiply_resident<C, kSigned, decltype(chunk)::value>(params, rings, sums)
               : multiply_streamed<C, kSigned, decltype(chunk)::value>(params, rings, sums);
    };
    const int chunk = params.problem.layout.chunk;
    chunk == 128  ? run(std::integral_constant<int, 128>{})
    : chunk == 64 ? run(std::integral_constant<int, 64>{})
                  : run(std::integral_constant<int, 32>{});
  });
  ptx::fence_accumulators(sums);
}

// An idle consumer must still release the weights' slots, since their barriers count it.
__device__ inline void skip_steps(Ring& weights, int64_t steps) {
#pragma unroll 1
  for (int64_t step = 0; step < steps; ++step, weights.advance()) {
    weights.wait_until_full();
    release(weights.slot());
  }
}

#endif  // HIGHWAY_HAS_HOPPER

}  // namespace highway_ext::int8::cuda::hopper
