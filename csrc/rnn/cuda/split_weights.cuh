// An MMA warp's share of float32 weights, for products in halves (halves.cuh).
//
// The packed weights and the operand are float32, laid out as for TF32, and the warp does all the
// splitting. A *pair* of slices becomes one float16 fragment of high halves and one of low halves.
// The warp's weights have one scale, and its slices of each row of an operand have another.
#pragma once

#include "rnn/cuda/halves.cuh"
#include "rnn/cuda/weights.cuh"

namespace highway_ext::rnn::cuda {

// Its functions mean what those of Weights do. A share has an even number of slices.
template <int kHeight, int kResidentFragments>
class SplitWeights {
 public:
  static constexpr int kResidentSlices = resident_slices(kResidentFragments, kHeight, true);
  static constexpr int kLongestRun = longest_run(kHeight, true);
  static constexpr int kSlicesAtOnce = 2;

  __device__ explicit SplitWeights(const WeightShare& share)
      : slices_(share.slices), spilled_(share.spilled(kResidentSlices, kHeight)) {
    const Scale scale = scale_of(share);
    down_ = scale.down();
    const auto split = [&](int row, int pair) -> Fragments {
      const uint4 first = share.fragment(row, 2 * pair), second = share.fragment(row, 2 * pair + 1);
      const Halves a = split_bits(scale, first.x, first.z), b = split_bits(scale, first.y, first.w);
      const Halves c = split_bits(scale, second.x, second.z),
                   d = split_bits(scale, second.y, second.w);
      return {{a.high, b.high, c.high, d.high}, {a.low, b.low, c.low, d.low}};
    };
#pragma unroll 1
    for (int pair = kResidentPairs; 2 * pair < slices_; ++pair) {
#pragma unroll
      for (int row = 0; row < kHeight; ++row) {
        const Fragments fragments = split(row, pair);
        spilled(row, pair)[0] = fragments.high, spilled(row, pair)[kWarpSize] = fragments.low;
      }
    }
#pragma unroll
    for (int at = 0; at < kResidentPairs * kHeight; ++at) {
      resident_[at / kHeight][at % kHeight] = split(at % kHeight, at / kHeight);
    }
  }

  template <typename Use>
  __device__ __forceinline__ void with_resident_count(Use use) const {
    with_constant<1, kResidentPairs>(slices_ / 2, [&](auto pairs) {
      use(std::integral_constant<int, 2 * decltype(pairs)::value>{});
    });
  }

  template <int kCount>
  __device__ __forceinline__ void multiply(std::integral_constant<int, kCount> /*resident*/,
                                           const std::byte* operand,
                                           float4 (&sums)[kHeight]) const {
    const int slices = kCount == kResidentSlices ? slices_ : kCount;
    const uint2* own = reinterpret_cast<const uint2*>(operand) + lane_index();
    float most = 0;
#pragma unroll 4
    for (int slice = 0; slice < slices; slice += 2) {
      most = fmaxf(
          most, fmaxf(magnitude(own[slice * kWarpSize]), magnitude(own[(slice + 1) * kWarpSize])));
    }
    const Scale scale(largest_in_lanes<kRowLanes>(most));
    const auto columns_of = [&](int pair) {
      return split_pair(scale, own[2 * pair * kWarpSize], own[(2 * pair + 1) * kWarpSize]);
    };
    Sums both{};
#pragma unroll
    for (int pair = 0; pair < kCount / 2; ++pair) add<true>(pair, columns_of(pair), both);
#pragma unroll 2
    for (int pair = kResidentPairs; 2 * pair < slices; ++pair)
      add<false>(pair, columns_of(pair), both);
    finish(both, scale, sums);
  }

  template <int kRun, typename Await>
  __device__ __forceinline__ void multiply_runs(int slices, Await await,
                                                float4 (&sums)[kHeight]) const {
    static_assert(kResidentSlices <= kPolledSlices);
    auto run = await(0, kRun);
    float most = largest_in(run, 0);
    Sums both{};
#pragma unroll
    for (int pair = 0; pair < kRun / 2; ++pair) {
      const Columns columns = split_pair(Scale(most), run[2 * pair], run[2 * pair + 1]);
      pair < kResidentPairs ? add<true>(pair, columns, both) : add<false>(pair, columns, both);
    }
#pragma unroll 1
    for (int done = kRun; kRun == kPolledSlices && done < slices; done += kRun) {
      run = await(done, slices - done);
      const float before = Scale(most).down();
      most = largest_in(run, most);
      const float2 shrink = of_own_rows(before * Scale(most).up());
#pragma unroll
      for (int row = 0; row < kHeight; ++row) {
        both.high[row] = times(both.high[row], shrink);
        both.cross[row] = times(both.cross[row], shrink);
      }
#pragma unroll
      for (int i = 0; i < kRun; i += 2) {
        if (done + i < slices)
          add<false>((done + i) / 2, split_pair(Scale(most), run[i], run[i + 1]), both);
      }
    }
    finish(both, Scale(most), sums);
  }

 private:
  static constexpr int kResidentPairs = kResidentSlices / 2;
  static constexpr int kRowLanes = kWarpSize / kTileRows;

  struct Fragments {
    uint4 high, low;
  };
  struct Columns {
    uint2 high, low;
  };
  struct Sums {
    float4 high[kHeight], cross[kHeight];
  };

  __device__ static float magnitude(uint2 bits) {
    return fmaxf(fabsf(__uint_as_float(bits.x)), fabsf(__uint_as_float(bits.y)));
  }

  __device__ static Halves split_bits(Scale scale, uint32_t a, uint32_t b) {
    return scale.split(__uint_as_float(a), __uint_as_float(b));
  }

  __device__ static Columns split_pair(Scale scale, uint2 first, uint2 second) {
    const Halves a = split_bits(scale, first.x, first.y), b = split_bits(scale, second.x, second.y);
    return {{a.high, b.high}, {a.low, b.low}};
  }

  __device__ static Scale scale_of(const WeightShare& share) {
    float most = 0;
#pragma unroll 2
    for (int slice = 0; slice < share.slices; ++slice) {
#pragma unroll
      for (int row = 0; row < kHeight; ++row) {
        const uint4 bits = share.fragment(row, slice);
        most = largest(most, magnitude({bits.x, bits.y}), magnitude({bits.z, bits.w}));
      }
    }
    return Scale(largest_in_lanes<kWarpSize>(most));
  }

  template <int kRun>
  __device__ static float largest_in(const Vector<uint2, kRun>& run, float most) {
#pragma unroll
    for (int i = 0; i < kRun; i += 2)
      most = largest(most, magnitude(run[i]), magnitude(run[i + 1]));
    return largest_in_lanes<kRowLanes>(most);
  }

  // A lane reads one row of an operand, but has the sums of two others. This takes a value for the
  // first to those for the others.
  __device__ static float2 of_own_rows(float value) {
    const int first = lane_index() % kRowLanes * 2 * kRowLanes;
    return {__shfl_sync(~0u, value, first), __shfl_sync(~0u, value, first + kRowLanes)};
  }

  __device__ static float4 times(const float4& sums, float2 factors) {
    return {sums.x * factors.x, sums.y * factors.y, sums.z * factors.x, sums.w * factors.y};
  }

  __device__ uint4* spilled(int row, int pair) const {
    return spilled_ + ((pair - kResidentPairs) * kHeight + row) * 2 * kWarpSize;
  }

  // A resident pair's number must be a constant.
  template <bool kIsResident>
  __device__ __forceinline__ void add(int pair, const Columns& columns, Sums& sums) const {
#pragma unroll
    for (int row = 0; row < kHeight; ++row) {
      const uint4 high = kIsResident ? resident_[pair][row].high : spilled(row, pair)[0];
      ptx::mma_sync<__half>(sums.cross[row], high, columns.low);
      ptx::mma_sync<__half>(sums.high[row], high, columns.high);
    }
#pragma unroll
    for (int row = 0; row < kHeight; ++row) {
      const uint4 low = kIsResident ? resident_[pair][row].low : spilled(row, pair)[kWarpSize];
      ptx::mma_sync<__half>(sums.cross[row], low, columns.high);
    }
  }

  __device__ __forceinline__ void finish(const Sums& both, Scale scale,
                                         float4 (&sums)[kHeight]) const {
    const float2 down = of_own_rows(scale.down() * down_);
#pragma unroll
    for (int row = 0; row < kHeight; ++row) {
      const float4 &high = both.high[row], &cross = both.cross[row];
      sums[row] = times({high.x + kLowUnit * cross.x, high.y + kLowUnit * cross.y,
                         high.z + kLowUnit * cross.z, high.w + kLowUnit * cross.w},
                        down);
    }
  }

  Fragments resident_[kResidentPairs][kHeight];
  int slices_;
  uint4* spilled_;
  float down_;
};

// Loads a warp's share, and calls `use` with it as Weights or, if the plan says so, SplitWeights.
template <typename T, int kHeight, int kResidentFragments, bool kAsTuring = false, typename Use>
__device__ __forceinline__ void with_weights(const Plan& plan, const WeightShare& share, Use use) {
  if constexpr (std::is_same_v<T, float>) {
    if (plan.is_split) return use(SplitWeights<kHeight, kResidentFragments>(share));
  }
  use(Weights<T, kHeight, kResidentFragments, kAsTuring>(share));
}

}  // namespace highway_ext::rnn::cuda
